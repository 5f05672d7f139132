//! The traits through which `#[attention_kernel]` tells the type system what a kernel takes.
//!
//! Only generated code implements them.

use std::marker::PhantomData;

use attn_spec::{Form, Table};
use miniz_oxide::inflate::decompress_to_vec_zlib;

/// A type marked with `#[attention_kernel]`. Only that attribute implements this.
///
/// ```
/// use attn::{Kernel, Signature};
///
/// fn load_on<K: Signature>(gpus: &[usize]) -> attn::Result<Vec<Kernel<K>>> {
///     gpus.iter().map(|&gpu| Kernel::load(&attn::context(gpu)?)).collect()
/// }
/// ```
pub trait Signature: 'static {
    /// The state of a call that has been given no option yet.
    type Fresh;

    #[doc(hidden)]
    const BUILD: Build<Self>;
}

/// Kernel names, each with one of its images under zlib; or why nothing was compiled.
type Images = Result<&'static [(&'static str, Form, &'static [u8])], &'static str>;

/// The kernels behind the annotated type `K`.
///
/// Safe calls trust it, so only `unsafe` code can make one, and none of it can be replaced afterwards. The
/// other traits here need no such care: whatever they claim, each call is validated against this.
#[doc(hidden)]
#[derive(Debug)]
pub struct Build<K: ?Sized> {
    pub(crate) tables: PackedTables,
    images: Images,
    owner: PhantomData<fn(&K)>,
}

impl<K: ?Sized> Build<K> {
    /// For an annotation that has an error. A program that loads it does not compile.
    pub const NOTHING: Self = Self {
        tables: PackedTables { variants: &[], guards: &[] },
        images: Err("the annotation did not compile"),
        owner: PhantomData,
    };

    /// From each variant's packed dispatch table, their packed guards, and their images.
    ///
    /// # Safety
    ///
    /// Each image must be what this release of attn compiles for the tables' kernel of that name.
    pub const unsafe fn new(
        variants: &'static [&'static [u8]],
        guards: &'static [u8],
        images: Images,
    ) -> Self {
        Self { tables: PackedTables { variants, guards }, images, owner: PhantomData }
    }
}

/// The dispatch tables of one or more variants, as the macros embed them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedTables {
    variants: &'static [&'static [u8]],
    guards: &'static [u8],
}

impl PackedTables {
    /// One table with the cells of them all.
    pub(crate) fn unpack(self) -> Table {
        Table::unpack_all(self.variants, self.guards)
            .expect("the macro packed the tables with this release of attn-spec")
    }
}

/// The image of the kernel `name` among those of `K`.
pub(crate) fn image_of<K: Signature>(name: &str, form: Form) -> Option<Vec<u8>> {
    // Evaluated only when this is compiled to code, so `cargo check` and `cargo doc` need no nvcc.
    let images = const {
        match K::BUILD.images {
            Ok(images) => images,
            Err(why) => panic!("{}", why),
        }
    };
    let (.., packed) = images.iter().find(|image| (image.0, image.1) == (name, form))?;
    decompress_to_vec_zlib(packed).ok()
}

/// The kernel was built for queries of type `Q` with keys and values of type `Kv`.
///
/// ```
/// use attn::signature::Reads;
/// use attn::{Call, Element, Kernel, Signature, View};
///
/// fn self_attention<'a, K, T>(kernel: &'a Kernel<K>, x: View<'a, T>) -> Call<'a, K, T, T, K::Fresh>
/// where
///     K: Signature + Reads<T>,
///     T: Element,
/// {
///     kernel.call(x, x, x)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built for `{Q}` queries with `{Kv}` keys and values",
    label = "these tensors have another dtype than the kernel",
    note = "convert the tensors, or list their dtype in variants.yaml and allow it in the annotation",
    note = "code that is generic over the dtype needs the bound `{Self}: attn::signature::Reads<{Q}, {Kv}>`"
)]
pub trait Reads<Q, Kv = Q> {}

/// The kernel was built to write `Out` for queries of type `Q`.
///
/// ```
/// use attn::cudarc::driver::CudaStream;
/// use attn::signature::{Reads, Writes};
/// use attn::{Element, Kernel, View, ViewMut, attention_kernel};
///
/// #[attention_kernel(variant = "prefill", mask = causal)]
/// struct Prefill;
///
/// fn attend<T: Element>(kernel: &Kernel<Prefill>, stream: &CudaStream, x: View<T>, out: ViewMut<T>) -> attn::Result<()>
/// where
///     Prefill: Reads<T> + Writes<T>,
/// {
///     kernel.call(x, x, x).launch(stream, out)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to write `{Out}` for `{Q}` queries",
    label = "this output has another dtype than the kernel's `out_dtype`",
    note = "code that is generic over the dtype needs the bound `{Self}: attn::signature::Writes<{Q}, {Out}>`"
)]
pub trait Writes<Q, Out = Q> {}

/// The kernel was built to write `Out`, and so can merge two outputs of that type.
///
/// ```
/// use attn::signature::Merges;
/// use attn::{Element, Kernel, Merge, Signature, Slice, View};
///
/// fn both<'a, K, T>(kernel: &'a Kernel<K>, [first, second]: [(View<'a, T>, Slice<'a, f32>); 2]) -> Merge<'a, T>
/// where
///     K: Signature + Merges<T>,
///     T: Element,
/// {
///     kernel.merge(first, second)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to write `{Out}`, and so cannot merge it",
    label = "this has another dtype than the kernel's `out_dtype`",
    note = "code that is generic over the dtype needs the bound `{Self}: attn::signature::Merges<{Out}>`"
)]
pub trait Merges<Out> {}

/// The kernel was built for a paged KV cache of type `Kv`, and can append tokens of type `New` to it.
///
/// ```
/// use attn::cudarc::driver::CudaStream;
/// use attn::signature::Caches;
/// use attn::{Element, Kernel, KvCache, Signature, Slots, View, ViewMut};
///
/// fn store<K, T>(kernel: &Kernel<K>, stream: &CudaStream, x: View<T>, slots: Slots, to: KvCache<ViewMut<T>>) -> attn::Result<()>
/// where
///     K: Signature + Caches<T>,
///     T: Element,
/// {
///     kernel.append(x, x, slots).launch(stream, to)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to write `{New}` into a paged cache of `{Kv}`",
    label = "the kernel lacks `layout: paged`, or has other dtypes",
    note = "code that is generic over the dtype needs the bound `{Self}: attn::signature::Caches<{New}, {Kv}>`"
)]
pub trait Caches<New, Kv = New> {}

/// The struct that the annotation on `K` declares for its variant's `inputs`.
///
/// ```
/// use attn::signature::{Give, InputsOf, Takes, option};
/// use attn::{Call, bf16};
///
/// fn with<'a, K, S>(call: Call<'a, K, bf16, bf16, S>, all: impl InputsOf<'a, K>) -> Call<'a, K, bf16, bf16, S::Next>
/// where
///     K: Takes<option::Inputs>,
///     S: Give<option::Inputs>,
/// {
///     call.inputs(all)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the inputs of `{K}`",
    note = "the annotation declares a struct for them, whose name is the kernel's followed by `Inputs`"
)]
pub trait InputsOf<'a, K> {
    #[doc(hidden)]
    fn give(self, call: crate::dynamic::Call<'a>) -> crate::dynamic::Call<'a>;
}

/// The struct that the annotation on `K` declares for its variant's `inputs` as another framework's tensors, of type
/// `T`. An adapter takes it, so that leaving an input out is a type error there too.
///
/// ```
/// use attn::dynamic::{Call, Input};
/// use attn::signature::TensorsOf;
///
/// fn with<'a, K>(call: Call<'a>, all: impl TensorsOf<K, Input<'a>>) -> Call<'a> {
///     all.named().fold(call, |call, (name, input)| call.input(name, input))
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the inputs of `{K}` as `{T}`",
    note = "the annotation declares a struct for them, whose name is the kernel's followed by `Tensors`"
)]
pub trait TensorsOf<K, T> {
    /// Each input's name and tensor.
    fn named(self) -> impl Iterator<Item = (&'static str, T)>;
}

macro_rules! markers {
    (@owner DBias) => { "Backward" };
    (@owner $name:ident) => { "Call" };
    ($($key:ident { $($name:ident $method:literal = $use:expr,)+ })+) => {
        /// The options of a call, as types. Each is named after the method that gives it.
        pub mod option {$($(
            #[doc = concat!(
                "Stands for [`", $method, "`](crate::", markers!(@owner $name), "::", $method, ") in the bounds \
                 [`Takes`](super::Takes) and [`Give`](super::Give), which have examples."
            )]
            #[derive(Debug)]
            pub enum $name {}
        )+)+}
    };
}
attn_spec::methods!(markers);

/// Some kernel of the annotation has the [`option`], or leaves it to the call.
///
/// ```
/// use attn::signature::{Takes, option};
/// use attn::{Call, Splits, bf16};
///
/// fn batch_invariant<K: Takes<option::Splits>, S>(call: Call<K, bf16, bf16, S>) -> Call<K, bf16, bf16, S> {
///     call.splits(Splits::Size(512))
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not built to take `{O}`",
    label = "its kernels lack this option, or have only one value of it",
    note = "list the option in variants.yaml, and allow it in the annotation"
)]
pub trait Takes<O> {}

/// The state of a call that can be given the [`option`].
///
/// ```
/// use attn::signature::{Give, Takes, option};
/// use attn::{Call, bf16};
///
/// fn capped<K, S>(call: Call<K, bf16, bf16, S>) -> Call<K, bf16, bf16, S::Next>
/// where
///     K: Takes<option::Softcap>,
///     S: Give<option::Softcap>,
/// {
///     call.softcap(50.0)
/// }
/// ```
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
///
/// ```
/// use attn::signature::Complete;
/// use attn::{Call, bf16};
///
/// fn largest_workspace<K, S: Complete>(calls: &[Call<K, bf16, bf16, S>]) -> attn::Result<usize> {
///     calls.iter().try_fold(0, |largest, call| Ok(call.workspace_bytes()?.max(largest)))
/// }
/// ```
pub trait Complete {}

/// Declares `Needs`, with a place for each group of methods that stand in for one another.
macro_rules! needs {
    ($($place:ident { $($option:ident $method:literal = $use:expr,)+ })+) => {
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
attn_spec::methods!(needs);
