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

/// The kernel was built to write `Out`, and so can merge two outputs of that type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to write `{Out}`, and so cannot merge it",
    label = "this has another dtype than the kernel's `out_dtype`"
)]
pub trait Merges<Out> {}

macro_rules! options {
    ($($name:ident $method:literal,)+) => {
        /// The options of a call, as types. Each is named after the method that gives it.
        pub mod option {$(
            #[doc = concat!("What `", $method, "` gives.")]
            #[derive(Debug)]
            pub enum $name {}
        )+}
    };
}

options! {
    Mask "mask", Window "window", Varlen "varlen", Paged "paged", Softmax "softmax", Sinks "sinks",
    Softcap "softcap", Alibi "alibi", Bias "bias", Dropout "dropout", Quant "quant", Accum "accum",
    QScale "q_scale", KvScales "kv_scales", BlockScales "block_scales", OutScale "out_scale",
    MaxLogit "max_logit", Splits "splits", Backward "backward",
}

/// Some kernel of the annotation has the [`option`], or leaves it to the call.
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to take `{O}`",
    label = "its kernels lack this option, or have only one value of it",
    note = "list the option in variants.yaml, and allow it in the annotation"
)]
pub trait Takes<O> {}

/// The state of a call that can be given the [`option`].
pub trait Give<O> {
    /// Its state afterwards.
    type Next;
}

/// An option that was given, or is not needed.
#[doc(hidden)]
#[derive(Debug)]
pub enum Nothing {}

#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "this call lacks an option that its kernel needs: `{Self}`",
    label = "cannot launch yet",
    note = "add the method of that name to the call; or, to fix a choice, give its value in the annotation"
)]
pub trait Settled {}

impl Settled for Nothing {}

/// The state of a call that has every option that its kernel needs.
pub trait Complete {}

/// Declares `Needs`, with a place for each group of options that stand in for one another.
macro_rules! needs {
    ($($place:ident: $($option:ident)|+,)+) => {
        /// The options that a call still lacks.
        #[doc(hidden)]
        #[derive(Debug)]
        pub struct Needs<$($place = Nothing),+>(PhantomData<($($place,)+)>);

        impl<$($place: Settled),+> Complete for Needs<$($place),+> {}
        needs!(@give [] $($place [$($option)+])+);
    };
    (@give [$($before:ident)*] $place:ident [$option:ident $($more:ident)*] $($after:ident $theirs:tt)*) => {
        impl<$($before,)* $place, $($after),*> Give<option::$option> for Needs<$($before,)* $place, $($after),*> {
            type Next = Needs<$($before,)* Nothing, $($after),*>;
        }
        needs!(@give [$($before)*] $place [$($more)*] $($after $theirs)*);
    };
    (@give [$($before:ident)*] $place:ident [] $($rest:tt)*) => {
        needs!(@give [$($before)* $place] $($rest)*);
    };
    (@give [$($all:ident)*]) => {};
}

// attn-macros fills the places in this order.
needs! {
    A: Mask | Window,
    B: Varlen | Paged,
    C: Softmax | Sinks,
    D: Softcap,
    E: Alibi,
    F: Bias,
    G: Dropout,
    H: Quant,
    I: Accum,
    J: QScale,
    K: KvScales | BlockScales,
}
