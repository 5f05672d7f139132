//! What a row of the table of arrays says. An array is a contiguous buffer that a call has beside its tensors.

use std::ops::{Index, IndexMut};

use super::Role;
use crate::Config;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// Single-precision floats.
    F32,
    /// Positions, lengths and page numbers.
    I32,
    /// The power-of-two scales of mxfp8, which kernels read four at a time.
    E8M0,
    /// Plain bytes.
    U8,
    /// Dropout's seed and offset.
    U64,
}

impl Element {
    /// The size of one.
    pub const fn bytes(self) -> usize {
        match self {
            Self::U64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::E8M0 | Self::U8 => 1,
        }
    }

    /// What the address of an array of them must be a multiple of.
    pub const fn alignment(self) -> u64 {
        if matches!(self, Self::E8M0) { 4 } else { self.bytes() as u64 }
    }
}

/// Which pass reads an array, and which writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Both passes read it.
    Read,
    /// The forward pass writes it, and the backward pass reads it.
    Saved,
    /// The forward pass writes it, and the backward pass does not take it.
    Statistic,
    /// The backward pass reads it, and the forward pass does not take it.
    Upstream,
    /// The backward pass writes it, and the forward pass does not take it.
    Gradient,
    /// Both passes write it, and nobody else reads it.
    Scratch,
}

/// An axis of an array, by the count of the call that gives its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    /// The batch axis of Q. A packed call has none.
    Batch,
    /// The batch axis of K and V.
    KvBatch,
    /// The sequences.
    Sequences,
    /// One more than the sequences.
    Boundaries,
    /// The entries of one sequence in the block table.
    TableWidth,
    /// The token axis of Q.
    Queries,
    /// The token axis of K and V.
    Keys,
    /// The token axis of K and V, in blocks of 32.
    KeyBlocks,
    /// The query heads.
    Heads,
    /// The KV heads.
    KvHeads,
    /// The head dim of Q and K, in blocks of 32.
    QkBlocks,
    /// The head dim of V.
    VDim,
    /// Two, in every call.
    Pair,
}

/// How an array's length must compare with the product of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It is that product.
    Exact,
    /// It is that product, or 1 for a value that is broadcast.
    ExactOrOne,
    /// It is at least that product, and the rest is left alone.
    AtLeast,
    /// Its length depends on the kernel, and is checked once that is chosen.
    ByKernel,
}

/// The shape that an array must have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its axes, outermost first.
    pub axes: &'static [Dim],
    /// How its length must compare with their product.
    pub fit: Fit,
    /// The same in words, for an error.
    pub meaning: &'static str,
}

impl Extent {
    pub(super) const ANY: Self = Self { axes: &[], fit: Fit::ByKernel, meaning: "" };
    pub(super) const ROWS: Self = Self {
        fit: Fit::AtLeast,
        ..Self::exact(&[Dim::Batch, Dim::Heads, Dim::Queries], "[batch, heads, queries]")
    };
    pub(super) const HEADS: Self = Self::exact(&[Dim::Heads], "one for each query head");
    pub(super) const PHILOX: Self = Self::exact(&[Dim::Pair], "a seed and an offset");
    pub(super) const STARTS: Self = Self::exact(&[Dim::Boundaries], "as many as cu_seqlens_q");
    pub(super) const SEQUENCES: Self =
        Self::exact(&[Dim::Sequences], "one for each sequence, of the batch or of cu_seqlens_q");
    pub(super) const TABLE: Self =
        Self::exact(&[Dim::Sequences, Dim::TableWidth], "a row for each sequence");
    pub(super) const SCALES: Self = Self {
        fit: Fit::ExactOrOne,
        ..Self::exact(&[Dim::Heads], "one in all, or one for each head")
    };
    pub(super) const KV_SCALES: Self = Self { axes: &[Dim::KvHeads], ..Self::SCALES };
    pub(super) const Q_BLOCKS: Self = Self::exact(
        &[Dim::Batch, Dim::Queries, Dim::Heads, Dim::QkBlocks],
        "one for each block of 32",
    );
    pub(super) const K_BLOCKS: Self =
        Self { axes: &[Dim::KvBatch, Dim::Keys, Dim::KvHeads, Dim::QkBlocks], ..Self::Q_BLOCKS };
    pub(super) const V_BLOCKS: Self =
        Self { axes: &[Dim::KvBatch, Dim::KeyBlocks, Dim::KvHeads, Dim::VDim], ..Self::Q_BLOCKS };

    const fn exact(axes: &'static [Dim], meaning: &'static str) -> Self {
        Self { axes, fit: Fit::Exact, meaning }
    }
}

macro_rules! arrays {
    (
        |$params:ident, $tensor:ident|
        $(
            $(#[$doc:meta])*
            $role:ident $name:literal: $element:ident, $access:ident, $extent:expr, [$($method:ident),*], $example:expr, $place:expr;
        )+
    ) => {
        /// What an array is for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Role {
            $($(#[$doc])* $role,)+
        }

        impl Role {
            /// Every role.
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$role),+];

            /// Its name in messages, and in the files of `attn run`.
            pub const fn name(self) -> &'static str {
                (const { &[$($name),+] })[self as usize]
            }

            /// The type of its elements.
            pub const fn element(self) -> Element {
                (const { &[$(Element::$element),+] })[self as usize]
            }

            /// Which pass reads it, and which writes it.
            pub const fn access(self) -> Access {
                (const { &[$(Access::$access),+] })[self as usize]
            }

            /// The shape that it must have.
            pub const fn extent(self) -> &'static Extent {
                &(const { &[$($extent),+] })[self as usize]
            }

            /// The methods that give it. If there are none, every kernel takes it.
            pub const fn methods(self) -> &'static [Method] {
                match self {
                    $(Self::$role => &[$(Method::$method),*],)+
                }
            }

            /// The lowest and the highest of the values that tests and benchmarks give it.
            pub const fn example(self) -> Option<[f32; 2]> {
                [$($example),+][self as usize]
            }

            /// Tells a kernel where the array is.
            #[inline]
            pub fn place(self, $params: &mut $crate::params::Params, $tensor: $crate::params::Tensor) {
                match self {
                    $(Self::$role => $place,)+
                }
            }
        }
    };
}
pub(super) use arrays;

impl Role {
    /// Whether a kernel with `config` has a use for it.
    pub fn is_taken_by(self, config: &Config) -> bool {
        self.methods().is_empty() || self.methods().iter().any(|method| method.is_taken_by(config))
    }

    /// Whether a kernel with `config` cannot run without it.
    pub fn is_needed_by(self, config: &Config) -> bool {
        self.access() == Access::Read
            && self.methods().iter().any(|method| method.is_needed_by(config))
    }

    /// Those with this access that a kernel with `config` has a use for.
    pub fn taken_by(config: &Config, access: Access) -> impl Iterator<Item = Self> {
        Self::ALL
            .into_iter()
            .filter(move |role| role.access() == access && role.is_taken_by(config))
    }
}

/// Something for each role that a call has.
#[derive(Clone, Copy, Debug)]
pub struct ByRole<T>([Option<T>; Role::ALL.len()]);

impl<T> ByRole<T> {
    /// The roles that are there.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Role, &T)> {
        Role::ALL.iter().zip(&self.0).filter_map(|(&role, item)| Some((role, item.as_ref()?)))
    }

    /// The roles that are there, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Role, &mut T)> {
        Role::ALL.iter().zip(&mut self.0).filter_map(|(&role, item)| Some((role, item.as_mut()?)))
    }

    /// Whether `role` is there.
    pub fn has(&self, role: Role) -> bool {
        self[role].is_some()
    }
}

impl<T> Default for ByRole<T> {
    fn default() -> Self {
        Self([const { None }; Role::ALL.len()])
    }
}

impl<T> Index<Role> for ByRole<T> {
    type Output = Option<T>;

    fn index(&self, role: Role) -> &Option<T> {
        &self.0[role as usize]
    }
}

impl<T> IndexMut<Role> for ByRole<T> {
    fn index_mut(&mut self, role: Role) -> &mut Option<T> {
        &mut self.0[role as usize]
    }
}
