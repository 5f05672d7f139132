//! Slices whose element type is known only at run time.

use float8::F8E4M3;
use half::{bf16, f16};

use crate::ordering::Guard;
use crate::request::Array;
use crate::stream::Stream;
use crate::{Result, Slice, SliceMut};

/// A type that a call's buffers can hold.
pub trait Stored: Sized {
    /// Forgets the type of a slice's elements.
    fn erase(slice: Slice<'_, Self>) -> Memory<'_>;

    /// The same, for one that is written.
    fn erase_mut(slice: SliceMut<'_, Self>) -> MemoryMut<'_>;
}

macro_rules! memory {
    ($($case:ident($type:ty)),+) => {
        /// A [`Slice`] of any type.
        #[derive(Clone, Copy, Debug)]
        pub enum Memory<'a> {
            $($case(Slice<'a, $type>),)+
        }

        /// A [`SliceMut`] of any type.
        #[derive(Debug)]
        pub enum MemoryMut<'a> {
            $($case(SliceMut<'a, $type>),)+
        }

        $(impl Stored for $type {
            fn erase(slice: Slice<'_, Self>) -> Memory<'_> {
                Memory::$case(slice)
            }

            fn erase_mut(slice: SliceMut<'_, Self>) -> MemoryMut<'_> {
                MemoryMut::$case(slice)
            }
        })+

        impl Memory<'_> {
            pub(crate) fn len(&self) -> usize {
                match self {
                    $(Self::$case(slice) => slice.len(),)+
                }
            }

            pub(crate) fn acquire<'s>(&'s self, name: &str, stream: Stream<'s>) -> Result<(Array, Guard<'s>)> {
                match self {
                    $(Self::$case(slice) => slice.acquire(name, stream),)+
                }
            }
        }

        impl MemoryMut<'_> {
            pub(crate) fn len(&self) -> usize {
                match self {
                    $(Self::$case(slice) => slice.len(),)+
                }
            }

            pub(crate) fn acquire<'s>(&'s mut self, name: &str, stream: Stream<'s>) -> Result<(Array, Guard<'s>)> {
                match self {
                    $(Self::$case(slice) => slice.acquire(name, stream),)+
                }
            }
        }
    };
}
memory!(F16(f16), Bf16(bf16), F32(f32), E4m3(F8E4M3), I32(i32), I64(i64), U8(u8), U64(u64));
