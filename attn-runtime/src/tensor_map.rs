//! Tensor maps for TMA, encoded on the stack for each launch.

use std::sync::LazyLock;

use attn_spec::params::TensorMap;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::program::MapLayout;
use crate::{Error, Result, driver};

/// `cuTensorMapEncodeTiled`. cudarc declares it only if the nvcc on `PATH` is from CUDA 12 or later,
/// and that need not be the one that compiles the kernels.
type EncodeTiled = unsafe extern "system" fn(
    map: *mut TensorMap,
    element: u32,
    rank: u32,
    address: u64,
    sizes: *const u64,
    strides: *const u64,
    box_sizes: *const u32,
    element_steps: *const u32,
    interleave: u32,
    swizzle: u32,
    l2_promotion: u32,
    fill: u32,
) -> CUresult;

// The values of its enums, from cuda.h.
const DATA_TYPE_UINT16: u32 = 1;
const INTERLEAVE_NONE: u32 = 0;
const SWIZZLE_64B: u32 = 2;
const SWIZZLE_128B: u32 = 3;
const L2_PROMOTION_128B: u32 = 2;
const FILL_WITH_ZEROS: u32 = 0;

static ENCODE_TILED: LazyLock<Option<EncodeTiled>> = LazyLock::new(|| {
    // SAFETY: the type is that of the declaration in cuda.h, and the library is never unloaded.
    let symbol = unsafe { driver::library()?.get::<EncodeTiled>(c"cuTensorMapEncodeTiled") };
    symbol.ok().map(|function| *function)
});

pub(crate) fn encode(layout: &MapLayout) -> Result<TensorMap> {
    let failed = |status| Error::driver("encoding a tensor map", status);
    let encode = ENCODE_TILED.ok_or_else(|| failed(DriverError(CUresult::CUDA_ERROR_NOT_FOUND)))?;
    let mut map = TensorMap::default();
    // SAFETY: `TensorMap` has the size of a `CUtensorMap` and at least its alignment, and each array has
    // an entry for every axis that the driver reads. The address is only recorded.
    let status = unsafe {
        encode(
            &mut map,
            DATA_TYPE_UINT16,
            layout.rank,
            layout.address,
            layout.sizes.as_ptr(),
            layout.strides.as_ptr(),
            [layout.swizzle_bytes / 2, layout.box_rows, 1, 1, 1].as_ptr(),
            [1; 5].as_ptr(),
            INTERLEAVE_NONE,
            if layout.swizzle_bytes == 64 { SWIZZLE_64B } else { SWIZZLE_128B },
            L2_PROMOTION_128B,
            FILL_WITH_ZEROS,
        )
    };
    status.result().map_err(failed)?;
    Ok(mend(map, layout.span_bytes))
}

/// Bit 85 lets TMA touch the 128 KiB from a map's base when a box is out of bounds, which can fault on Blackwell.
/// Drivers up to CUDA 13.1 set it for smaller tensors too, and CUTLASS and Triton clear it as here. No driver can
/// tell a packed tensor's size, since its map declares huge axes.
fn mend(mut map: TensorMap, bytes: u64) -> TensorMap {
    if bytes < 128 << 10 {
        map.0[1] &= !(1 << 21);
    }
    map
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_small_tensors_are_mended() {
        let cleared = |bytes| !mend(TensorMap([u64::MAX; 16]), bytes).0[1];
        assert_eq!([cleared(131_071), cleared(131_072)], [1 << 21, 0]);
    }
}
