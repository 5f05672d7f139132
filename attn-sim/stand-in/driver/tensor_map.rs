//! `cuTensorMapEncodeTiled`, with the limits that `cuda.h` lists.

use super::pointer::{In, Out};
use super::{Result, Status};
use crate::tensor_map::{ELEMENTS, TensorMap};

fn require(holds: bool, limit: &str) -> Result {
    if holds { Ok(()) } else { Err(Status::InvalidValue.because(limit)) }
}

fn check(map: &TensorMap) -> Result {
    let all = |values: &[u64], limit: u64| {
        values[..map.rank].iter().all(|value| (1..=limit).contains(value))
    };
    let row_bytes = map.box_dims[0] * map.element_bytes();
    require(map.address.is_multiple_of(16), "globalAddress must be a multiple of 16")?;
    require(all(&map.dims, 1 << 32), "each globalDim must be from 1 to 2^32")?;
    require(
        map.strides[1..].iter().all(|&stride| stride.is_multiple_of(16) && stride < 1 << 40),
        "each of globalStrides must be a multiple of 16 below 2^40",
    )?;
    require(all(&map.box_dims, 256), "each boxDim must be from 1 to 256")?;
    require(all(&map.steps, 8), "each of elementStrides must be from 1 to 8")?;
    require(row_bytes.is_multiple_of(16), "boxDim[0] must span a multiple of 16 bytes")?;
    require(
        map.swizzle == 16 || row_bytes <= map.swizzle,
        "boxDim[0] must span no more than the swizzle",
    )?;
    require(
        !map.fills_nan || ELEMENTS[map.element].contains('f'),
        "only a floating-point tensor can be filled with NaN",
    )
}

api! {
    fn cuTensorMapEncodeTiled(
        result: Out<[u64; 16]>, element: u32, rank: u32, address: u64, dims: In<u64>, strides: In<u64>,
        box_dims: In<u32>, steps: In<u32>, interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) |driver| {
        let context = driver.current()?;
        if driver.context(context)?.gpu.sm < 90 {
            return Err(Status::NotSupported.because("tensor maps need compute capability 9.0"));
        }
        require(result.address().is_multiple_of(64), "the tensor map must be aligned to 64 bytes")?;
        require((1..=5).contains(&rank), "tensorRank must be from 1 to 5")?;
        require(element < 16 && interleave < 3 && swizzle < 7 && promotion < 4 && fill < 2, "an enum is out of range")?;
        if element > 10 || interleave != 0 || swizzle > 3 {
            return Err(Status::NotSupported.because("the simulator has no tf32, packed or interleaved tensors, and only 16-byte swizzle atoms"));
        }
        let (element, rank) = (element as usize, rank as usize);
        let mut map = TensorMap { address, element, rank, swizzle: 16 << swizzle, fills_nan: fill == 1, ..TensorMap::default() };
        for axis in 0..rank {
            (map.dims[axis], map.box_dims[axis], map.steps[axis]) = (dims.at(axis)?, box_dims.at(axis)?.into(), steps.at(axis)?.into());
            map.strides[axis] = if axis == 0 { map.element_bytes() } else { strides.at(axis - 1)? };
        }
        check(&map).and_then(|()| result.set(map.to_words()))
    };
}
