//! The traits through which `#[attention_kernel]` tells the type system what a kernel takes.
//!
//! Only generated code implements them.

use std::marker::PhantomData;

use attn_spec::{Form, Table};

/// A type marked with `#[attention_kernel]`.
pub trait Signature: 'static {
    /// The state of a call that has been given no option yet.
    type Fresh;

    /// Why nothing was compiled, if the build found no nvcc.
    #[doc(hidden)]
    const MISSING_TOOLKIT: Option<&'static str>;

    /// Kernel names, each with one of its images under zlib.
    #[doc(hidden)]
    const IMAGES: &'static [(&'static str, Form, &'static [u8])];

    #[doc(hidden)]
    fn table() -> Table;
}

/// The kernel was built for queries of type `Q` with keys and values of type `Kv`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built for `{Q}` queries with `{Kv}` keys and values",
    label = "these tensors have another dtype than the kernel",
    note = "convert the tensors, or list their dtype in variants.yaml and allow it in the annotation"
)]
pub trait Reads<Q, Kv = Q> {}

/// The kernel was built to write `Out` for queries of type `Q`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to write `{Out}` for `{Q}` queries",
    label = "this output has another dtype than the kernel's `out_dtype`"
)]
pub trait Writes<Q, Out = Q> {}

/// The annotation leaves the mask to the call.
#[diagnostic::on_unimplemented(
    message = "the mask of `{Self}` is fixed when it is built",
    label = "remove this",
    note = "to choose at run time, list several masks in variants.yaml and leave `mask` out of the annotation"
)]
pub trait ChoosesMask {}

/// Which of the options that a kernel needs a call still lacks.
#[derive(Debug)]
pub struct Needs<Mask>(PhantomData<Mask>);

/// An option that was given, or is not needed.
#[derive(Debug)]
pub enum Nothing {}

/// The mask is needed.
#[derive(Debug)]
pub enum AMask {}

/// A call that has every option that its kernel needs.
#[diagnostic::on_unimplemented(
    message = "this call lacks an option that its kernel needs: `{Self}`",
    label = "cannot launch yet",
    note = "the variant has several masks: add `.mask(..)` to the call, or `mask = ..` to the annotation"
)]
pub trait Complete {}

impl Complete for Needs<Nothing> {}
