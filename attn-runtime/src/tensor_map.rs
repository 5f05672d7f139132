//! Tensor maps for TMA, encoded on the stack for each launch.

use std::ffi::c_void;

use attn_spec::params::{Params, Tensor, TensorMap, TensorMaps};
use attn_spec::{Kernel, Quant, Version};
use cudarc::driver::sys;

use crate::request::Sizes;
use crate::{Error, Result};

/// The rows of Q that one consumer warpgroup takes.
const CONSUMER_ROWS: u32 = 64;

pub(crate) fn encode_all(
    kernel: &Kernel,
    params: &Params,
    sizes: &Sizes,
    driver: Version,
) -> Result<TensorMaps> {
    let config = &kernel.config;
    let element_bytes = if config.quant == Quant::None { config.dtype.bytes() } else { 1 };
    let encode = |tensor, dim: u32, (tokens, heads, box_rows)| {
        let shape = [sizes.batch(), tokens, heads, (dim * element_bytes).into()];
        encode(tensor, shape, box_rows, !sizes.is_dense(), driver)
    };
    let queries = (sizes.q.tokens, sizes.heads, CONSUMER_ROWS);
    let keys = (sizes.kv.tokens, sizes.kv_heads, kernel.tile.keys);
    Ok(TensorMaps {
        q: encode(&params.q, config.head_dim.qk, queries)?,
        k: encode(&params.k, config.head_dim.qk, keys)?,
        v: encode(&params.v, config.head_dim.v, keys)?,
        // The 8-bit kernels store from their registers.
        out: match element_bytes {
            1 => TensorMap::default(),
            _ => encode(&params.out, config.head_dim.v, queries)?,
        },
    })
}

/// `shape` ends in the bytes of a row. `corner` in wgmma_supply.cuh explains the axes of a packed tensor.
fn encode(
    tensor: &Tensor,
    shape: [u64; 4],
    box_rows: u32,
    is_packed: bool,
    driver: Version,
) -> Result<TensorMap> {
    let mut map = TensorMap::default();
    // A map cannot be empty. Without keys, the kernel never uses those of K and V.
    if shape.contains(&0) {
        return Ok(map);
    }
    let [batch, tokens, heads, row_bytes] = shape;
    // An axis of one element has no stride, and the driver wants one.
    let [batch_stride, token_stride, head_stride] =
        [tensor.batch_stride, tensor.token_stride, tensor.head_stride]
            .map(|stride| row_bytes.max(stride as u64));
    let bytes = (batch - 1) * batch_stride
        + (tokens - 1) * token_stride
        + (heads - 1) * head_stride
        + row_bytes;
    let (address, tokens, last, last_stride) = match (is_packed, u64::from(box_rows)) {
        (true, rows) => {
            (tensor.address.wrapping_sub(rows * token_stride), rows, tokens + 1, token_stride)
        }
        (false, _) => (tensor.address, tokens, batch, batch_stride),
    };
    // A box is one panel of a shared tile: as wide as the swizzle.
    let (panel_bytes, swizzle) = match row_bytes {
        ..=64 => (64, sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B),
        _ => (128, sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B),
    };
    // SAFETY: `TensorMap` has the size of a `CUtensorMap` and at least its alignment, and each array has
    // an entry for every axis that the driver reads. The address is only recorded.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut map).cast(),
            // Copies move bits, so one type serves all.
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            address as *mut c_void,
            [row_bytes / 2, tokens, heads, last].as_ptr(),
            [token_stride, head_stride, last_stride].as_ptr(),
            [panel_bytes / 2, box_rows, 1, 1].as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    status.result().map_err(|status| Error::driver("encoding a tensor map", status))?;
    Ok(mend(map, bytes, driver))
}

/// Drivers up to CUDA 13.1 set a bit that is wrong for a tensor under 128 KiB. Triton's launcher clears
/// it in the same way.
fn mend(mut map: TensorMap, bytes: u64, driver: Version) -> TensorMap {
    if driver <= Version::new(13, 1, 0) && bytes < 128 << 10 {
        map.0[1] &= !(1 << 21);
    }
    map
}

const _: () = assert!(
    size_of::<TensorMap>() == size_of::<sys::CUtensorMap>()
        && align_of::<TensorMap>() >= align_of::<sys::CUtensorMap>()
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_tensors_under_older_drivers_are_mended() {
        let cleared =
            |bytes, minor| !mend(TensorMap([u64::MAX; 16]), bytes, Version::new(13, minor, 0)).0[1];
        assert_eq!(
            [cleared(131_071, 1), cleared(131_072, 1), cleared(131_071, 2)],
            [1 << 21, 0, 0]
        );
    }
}
