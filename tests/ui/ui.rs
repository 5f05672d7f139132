//! Each way to get an annotation or a call wrong, with its exact message. `TRYBUILD=overwrite`
//! records them again.

#[test]
fn mistakes_are_compile_errors_that_say_what_to_do() {
    trybuild::TestCases::new().compile_fail("fail/*.rs");
}
