//! Tensors whose dtype is a value.

use attn_spec::Dtype;

use crate::error::require;
use crate::memory::{Memory, MemoryMut};
use crate::ordering::Guard;
use crate::request::{Geometry, Operand};
use crate::stream::Stream;
use crate::{Element, Result, Slice, SliceMut};

/// A tensor that a kernel reads, with its dtype as a value. It lies in a buffer of bytes or at a raw address,
/// and a [typed view](crate::View) converts into one.
///
/// ```
/// use attn::Dtype;
/// use attn::dynamic::View;
///
/// # let address = 0x7f00_0000_0000;
/// // Another framework's contiguous [batch, heads, sequence, dim] of [2, 8, 512, 64].
/// // SAFETY: that framework keeps the tensor alive and unwritten while the kernel runs.
/// let k = unsafe { View::from_raw(address, Dtype::Bf16, [2, 512, 8, 64], [8 * 512 * 64, 64, 512 * 64, 1]) }?;
/// assert_eq!((k.dtype(), k.shape()), (Dtype::Bf16, [2, 512, 8, 64]));
/// # Ok::<(), attn::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    memory: Memory<'a>,
    dtype: Dtype,
    geometry: Geometry,
}

/// A tensor that a kernel writes, with its dtype as a value. No two of its elements share an address. A
/// [typed view](crate::ViewMut) converts into one.
///
/// ```no_run
/// use attn::Dtype;
/// use attn::dynamic::ViewMut;
///
/// let stream = attn::context(0)?.default_stream();
/// let (dtype, shape) = (Dtype::F16, [1, 512, 32, 128]);
/// let mut bytes = stream.alloc_zeros::<u8>(shape.iter().product::<usize>() * dtype.bytes() as usize)?;
/// let out = ViewMut::bshd(&mut bytes, dtype, shape)?;
/// # Ok::<(), attn::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a> {
    memory: MemoryMut<'a>,
    dtype: Dtype,
    geometry: Geometry,
}

macro_rules! views {
    ($view:ident over $slice:ident as $memory:ident, erased by $erase:ident, checked by $check:ident) => {
        impl<'a> $view<'a> {
            /// A contiguous `[batch, sequence, heads, dim]`.
            pub fn bshd(bytes: impl Into<$slice<'a, u8>>, dtype: Dtype, shape: [usize; 4]) -> Result<Self> {
                Self::new(bytes.into(), dtype, Geometry::contiguous(shape, [0, 1, 2])?)
            }

            /// A contiguous `[batch, heads, sequence, dim]`.
            pub fn bhsd(bytes: impl Into<$slice<'a, u8>>, dtype: Dtype, shape: [usize; 4]) -> Result<Self> {
                Self::new(bytes.into(), dtype, Geometry::contiguous(shape, [0, 2, 1])?)
            }

            /// A contiguous `[tokens, heads, dim]` of packed sequences. It counts as a batch of 1.
            pub fn thd(
                bytes: impl Into<$slice<'a, u8>>,
                dtype: Dtype,
                [tokens, heads, dim]: [usize; 3],
            ) -> Result<Self> {
                Self::bshd(bytes, dtype, [1, tokens, heads, dim])
            }

            /// `[batch, sequence, heads, dim]` with a stride in elements for each. The last must be 1.
            pub fn strided(
                bytes: impl Into<$slice<'a, u8>>,
                dtype: Dtype,
                shape: [usize; 4],
                strides: [usize; 4],
            ) -> Result<Self> {
                Self::new(bytes.into(), dtype, Geometry::strided(shape, strides)?)
            }

            /// As [`Self::strided`], with its first element at the device address `address`.
            ///
            /// # Safety
            ///
            #[doc = concat!("That of [`", stringify!($slice), "::from_raw`], for every element that the shape and the strides reach.")]
            pub unsafe fn from_raw(
                address: u64,
                dtype: Dtype,
                shape: [usize; 4],
                strides: [usize; 4],
            ) -> Result<Self> {
                let geometry = Geometry::strided(shape, strides)?;
                require!(address != 0 || geometry.span() == 0, "the address of a tensor of {shape:?} is null");
                let len = geometry.span() as usize * dtype.bytes() as usize;
                // SAFETY: the caller vouches for the elements, and kernels touch nothing between them.
                Self::new(unsafe { $slice::from_raw(address, len) }, dtype, geometry)
            }

            /// `[batch, sequence, heads, dim]`, whatever the order in memory.
            pub fn shape(&self) -> [usize; 4] {
                self.geometry.shape()
            }

            /// The type of its elements.
            pub fn dtype(&self) -> Dtype {
                self.dtype
            }

            /// Without its address.
            pub(super) fn outline(&self) -> Operand {
                Operand { address: 0, dtype: self.dtype, geometry: self.geometry }
            }

            fn new(bytes: $slice<'a, u8>, dtype: Dtype, geometry: Geometry) -> Result<Self> {
                require!(
                    dtype != Dtype::Mxfp8,
                    "an mxfp8 tensor holds e4m3; view it as that, and give the call its `block_scales`"
                );
                geometry.$check(bytes.len() / dtype.bytes() as usize)?;
                Ok(Self { memory: $memory::U8(bytes), dtype, geometry })
            }
        }

        impl<'a, T: Element> From<crate::$view<'a, T>> for $view<'a> {
            fn from(typed: crate::$view<'a, T>) -> Self {
                Self { memory: T::$erase(typed.memory), dtype: T::DTYPE, geometry: typed.geometry }
            }
        }
    };
}
views!(View over Slice as Memory, erased by erase, checked by check_readable);
views!(ViewMut over SliceMut as MemoryMut, erased by erase_mut, checked by check_writable);

impl View<'_> {
    pub(crate) fn acquire<'s>(
        &'s self,
        name: &str,
        stream: Stream<'s>,
    ) -> Result<(Operand, Guard<'s>)> {
        let (array, guard) = self.memory.acquire(name, stream)?;
        Ok((Operand { address: array.address, ..self.outline() }, guard))
    }
}

impl ViewMut<'_> {
    pub(crate) fn acquire<'s>(
        &'s mut self,
        name: &str,
        stream: Stream<'s>,
    ) -> Result<(Operand, Guard<'s>)> {
        let (array, guard) = self.memory.acquire(name, stream)?;
        Ok((Operand { address: array.address, dtype: self.dtype, geometry: self.geometry }, guard))
    }
}
