//! The structs that kernels take as parameters. They are declared here once; `core/params.cuh` is
//! generated from them.

use std::fmt::Write;
use std::mem::offset_of;

/// A type that can be a field of a parameter struct.
trait Field {
    const C_NAME: &str;
}

macro_rules! scalars {
    ($($type:ty = $name:literal),+) => {$(
        impl Field for $type {
            const C_NAME: &str = $name;
        }
    )+};
}
scalars!(u64 = "u64", i64 = "i64", i32 = "i32", f32 = "float", TensorMap = "TensorMap");

/// A `CUtensorMap`, whose contents are the driver's business.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; 16]);

macro_rules! parameters {
    ($(
        $(#[doc = $doc:literal])+
        struct $name:ident { $($(#[doc = $field_doc:literal])+ $field:ident: $type:ty,)+ }
    )+) => {
        $(
            $(#[doc = $doc])+
            #[derive(Clone, Copy, Debug, Default, PartialEq)]
            #[repr(C)]
            pub struct $name {
                $($(#[doc = $field_doc])+ pub $field: $type,)+
            }

            impl Field for $name {
                const C_NAME: &str = stringify!($name);
            }
        )+

        fn write_structs(out: &mut String) -> std::fmt::Result {
            $(
                let name = stringify!($name);
                $(writeln!(out, "//{}", $doc)?;)+
                writeln!(out, "struct {name} {{")?;
                $(
                    $(writeln!(out, "  //{}", $field_doc)?;)+
                    writeln!(out, "  {} {};", <$type>::C_NAME, stringify!($field))?;
                )+
                writeln!(out, "}};\nstatic_assert(sizeof({name}) == {});", size_of::<$name>())?;
                $(
                    let (field, offset) = (stringify!($field), offset_of!($name, $field));
                    writeln!(out, "static_assert(offsetof({name}, {field}) == {offset});")?;
                )+
                writeln!(out)?;
            )+
            Ok(())
        }
    };
}

parameters! {
    /// A tensor of [batch, token, head, dim] whose last axis is contiguous.
    struct Tensor {
        /// Of its first element, in device memory.
        address: u64,
        /// In bytes, like the other strides.
        batch_stride: i64,
        /// From one token to the next.
        token_stride: i64,
        /// From one head to the next.
        head_stride: i64,
    }

    /// One forward call.
    struct ForwardParams {
        /// Queries.
        q: Tensor,
        /// Keys.
        k: Tensor,
        /// Values.
        v: Tensor,
        /// The result.
        out: Tensor,
        /// The address of a dense f32 [batch, head, query], or 0.
        lse: u64,
        /// Sequences.
        batch: i32,
        /// Query heads.
        heads: i32,
        /// Query heads for each KV head.
        group: i32,
        /// Queries in a sequence.
        q_len: i32,
        /// Keys in a sequence.
        kv_len: i32,
        /// Tiles of queries in a sequence.
        q_tiles: i32,
        /// Query heads, counted across the batch, that are scheduled together.
        section_heads: i32,
        /// The softmax scale times log2(e). It is positive.
        scale_log2: f32,
        /// That, rounded up to a power of two.
        exact_scale_log2: f32,
    }

    /// The tensors of a call, for kernels that move them by TMA.
    struct TensorMaps {
        /// Queries, in boxes of one consumer's rows.
        q: TensorMap,
        /// Keys, in boxes of one tile's rows.
        k: TensorMap,
        /// Values, like the keys.
        v: TensorMap,
        /// The result, like the queries.
        out: TensorMap,
    }
}

/// The text of `core/params.cuh`.
pub fn header() -> String {
    let mut text = String::from(
        "// Kernel parameters. Generated from attn-spec/src/params.rs by `cargo xtask generate`.\n\
         #pragma once\n\n#include <stddef.h>\n\n#include <attn/ptx/base.cuh>\n\nnamespace attn {\n\n\
         // A CUtensorMap.\nstruct alignas(128) TensorMap {\n  u64 opaque[16];\n};\n\n",
    );
    // Writing to a `String` cannot fail.
    let _ = write_structs(&mut text);
    text + "}  // namespace attn\n"
}
