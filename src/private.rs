//! What generated code refers to. None of it is stable.

pub use attn_macros::expand;

/// The types that a dispatch table is written in.
pub mod spec {
    pub use attn_spec::rules::{Condition, Quantity, Range, Refusal, Rule};
    pub use attn_spec::*;

    /// The items that these functions make.
    pub fn collect<T>(items: &[fn() -> T]) -> Vec<T> {
        items.iter().map(|make| make()).collect()
    }

    /// The config with these options, and the others at their defaults.
    pub fn config(dtype: Dtype, head_dim: HeadDim, others: &[(Key, Value)]) -> Config {
        Config::new(dtype, head_dim).with(&others.iter().copied().collect())
    }
}

/// Follows the error for a wrong annotation, so that the type's uses add no errors of their own.
#[doc(hidden)]
#[macro_export]
macro_rules! __accept_any_call {
    ($name:ident) => {
        impl $crate::Signature for $name {
            type Fresh = $crate::signature::Needs;
            const MISSING_TOOLKIT: Option<&'static str> = None;
            const IMAGES: &'static [(
                &'static str,
                $crate::__private::spec::Form,
                &'static [u8],
            )] = &[];

            fn table() -> $crate::__private::spec::Table {
                unreachable!("the annotation did not compile")
            }
        }
        impl<Q, Kv> $crate::signature::Reads<Q, Kv> for $name {}
        impl<Q, Out> $crate::signature::Writes<Q, Out> for $name {}
        impl<Out> $crate::signature::Merges<Out> for $name {}
        impl<O> $crate::signature::Takes<O> for $name {}
    };
}
