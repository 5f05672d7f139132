//! The one-dimensional buffers that a call may have beside its tensors.

use std::ops::{Index, IndexMut};

/// Elements in device memory.
#[derive(Clone, Copy, Debug)]
pub struct Array {
    /// Of the first.
    pub address: u64,
    /// How many there are.
    pub len: usize,
}

macro_rules! roles {
    ($($(#[$doc:meta])* $role:ident = $name:literal $bytes:literal,)+) => {
        /// What an [`Array`] is for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Role {
            $($(#[$doc])* $role,)+
        }

        impl Role {
            /// Every role.
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$role),+];

            /// Its name in messages.
            pub const fn name(self) -> &'static str {
                [$($name),+][self as usize]
            }

            /// The size of an element.
            pub const fn element_bytes(self) -> usize {
                [$($bytes),+][self as usize]
            }
        }
    };
}

roles! {
    /// The log-sum-exp, which the forward pass writes and the backward pass reads.
    Lse = "lse" 4,
    /// Each head's highest score.
    MaxLogit = "max_logit" 4,
    /// The gradient of the sinks.
    DSinks = "d_sinks" 4,
    /// Scratch memory.
    Workspace = "the workspace" 1,
    /// Where each sequence's queries begin.
    QStarts = "cu_seqlens_q" 4,
    /// Where each sequence's packed keys begin.
    KvStarts = "cu_seqlens_kv" 4,
    /// How many paged keys each sequence has.
    KvLens = "kv_lens" 4,
    /// Each sequence's pages.
    BlockTable = "block_table" 4,
    /// Each head's sink.
    Sinks = "sinks" 4,
    /// Each head's ALiBi slope.
    Slopes = "alibi_slopes" 4,
    /// The scale of e4m3 queries.
    QScale = "q_scale" 4,
    /// That of keys.
    KScale = "k_scale" 4,
    /// That of values.
    VScale = "v_scale" 4,
    /// That of the output.
    OutScale = "out_scale" 4,
    /// The scales of mxfp8 queries.
    QBlockScales = "q_scale" 1,
    /// Those of keys.
    KBlockScales = "k_scale" 1,
    /// Those of values.
    VBlockScales = "v_scale" 1,
}

/// Something for each role that a call has.
#[derive(Clone, Copy, Debug)]
pub struct ByRole<T>([Option<T>; Role::ALL.len()]);

impl<T> ByRole<T> {
    /// The roles that are there.
    pub fn iter(&self) -> impl Iterator<Item = (Role, &T)> {
        Role::ALL.into_iter().zip(&self.0).filter_map(|(role, item)| Some((role, item.as_ref()?)))
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (Role, &mut T)> {
        Role::ALL
            .into_iter()
            .zip(&mut self.0)
            .filter_map(|(role, item)| Some((role, item.as_mut()?)))
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        self[role].is_some()
    }
}

impl ByRole<Array> {
    /// 0 for one that is absent.
    pub(crate) fn address(&self, role: Role) -> u64 {
        self[role].map_or(0, |array| array.address)
    }

    pub(crate) fn len(&self, role: Role) -> usize {
        self[role].map_or(0, |array| array.len)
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
