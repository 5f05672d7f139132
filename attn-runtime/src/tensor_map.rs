//! Tensor maps for TMA, encoded on the stack for each launch.

use std::ffi::c_void;

use attn_spec::params::{TensorMap, TensorMaps};
use attn_spec::{Tile, Version};
use cudarc::driver::sys;

use crate::request::{Operand, Request};
use crate::{Error, Result};

/// A box is one panel of a shared tile: as wide as the swizzle.
const PANEL_BYTES: u32 = 128;
/// The rows of Q that one consumer warpgroup takes.
const CONSUMER_ROWS: u32 = 64;

pub(crate) fn encode_all(request: &Request, tile: &Tile, driver: Version) -> Result<TensorMaps> {
    Ok(TensorMaps {
        q: encode(&request.q, CONSUMER_ROWS, driver)?,
        k: encode(&request.k, tile.keys, driver)?,
        v: encode(&request.v, tile.keys, driver)?,
        out: encode(&request.out, CONSUMER_ROWS, driver)?,
    })
}

fn encode(operand: &Operand, rows: u32, driver: Version) -> Result<TensorMap> {
    let mut map = TensorMap::default();
    let bytes = operand.geometry.span() * u64::from(operand.dtype.bytes());
    // A map cannot be empty. Without keys, the kernel never uses those of K and V.
    if bytes == 0 {
        return Ok(map);
    }
    let [batch, tokens, heads, dim] = operand.geometry.shape().map(|size| size as u64);
    // An axis of one element has no stride, and the driver wants one.
    let [batch_stride, token_stride, head_stride] =
        operand.byte_strides().map(|stride| stride.max(dim * u64::from(operand.dtype.bytes())));
    // SAFETY: `TensorMap` has the size of a `CUtensorMap` and at least its alignment, and each array has
    // an entry for every axis that the driver reads. The address is only recorded.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut map).cast(),
            // Copies move bits, so one type serves f16 and bf16.
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            operand.address as *mut c_void,
            [dim, tokens, heads, batch].as_ptr(),
            [token_stride, head_stride, batch_stride].as_ptr(),
            [PANEL_BYTES / operand.dtype.bytes(), rows, 1, 1].as_ptr(),
            [1; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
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
