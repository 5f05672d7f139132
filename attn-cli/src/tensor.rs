//! Tensors whose dtype is known only at run time, and one call on them.

use attn_runtime::cudarc::driver::{CudaSlice, DevicePtr};
use attn_runtime::engine::Engine;
use attn_runtime::request::{Geometry, Operand, Options, Request};
use attn_runtime::{bf16, f16};
use attn_spec::{Dtype, Kernel};

use crate::failure::{Failure, Result};
use crate::gpu::Gpu;

/// A contiguous `[batch, sequence, heads, dim]` on the host.
pub(crate) struct HostTensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: [usize; 4],
    pub(crate) bytes: Vec<u8>,
}

pub(crate) fn encode(dtype: Dtype, values: &[f64]) -> Vec<u8> {
    match dtype {
        Dtype::F16 => values.iter().flat_map(|&x| f16::from_f64(x).to_le_bytes()).collect(),
        Dtype::Bf16 => values.iter().flat_map(|&x| bf16::from_f64(x).to_le_bytes()).collect(),
        _ => values.iter().flat_map(|&x| (x as f32).to_le_bytes()).collect(),
    }
}

pub(crate) fn decode(dtype: Dtype, bytes: &[u8]) -> Vec<f64> {
    match dtype {
        Dtype::F16 => bytes.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x).to_f64()).collect(),
        Dtype::Bf16 => {
            bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f64()).collect()
        }
        _ => bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x).into()).collect(),
    }
}

/// One forward call with its memory on the device, ready to launch any number of times.
pub(crate) struct DeviceCall<'a> {
    gpu: &'a Gpu,
    request: Request,
    out: CudaSlice<u8>,
    lse: CudaSlice<u8>,
    _inputs: Vec<CudaSlice<u8>>,
}

impl<'a> DeviceCall<'a> {
    pub(crate) fn new(
        gpu: &'a Gpu,
        [q, k, v]: [&HostTensor; 3],
        out_dtype: Dtype,
        options: Options,
    ) -> Result<Self> {
        // A driver without memory pools refuses an empty allocation.
        let allocate = |bytes: usize| gpu.stream.alloc_zeros::<u8>(bytes.max(1));
        let address = |memory: &CudaSlice<u8>| memory.device_ptr(&gpu.stream).0;
        let mut inputs = Vec::new();
        let mut upload = |tensor: &HostTensor| -> Result<Operand> {
            let geometry = Geometry::contiguous(tensor.shape, [0, 1, 2])?;
            let mut memory = allocate(tensor.bytes.len())?;
            gpu.stream.memcpy_htod(&tensor.bytes, &mut memory)?;
            let operand = Operand { address: address(&memory), dtype: tensor.dtype, geometry };
            inputs.push(memory);
            Ok(operand)
        };
        let [batch, q_len, heads, _] = q.shape;
        let geometry = Geometry::contiguous([batch, q_len, heads, v.shape[3]], [0, 1, 2])?;
        let rows = batch.saturating_mul(q_len).saturating_mul(heads);
        let (out, lse) = (
            allocate(geometry.span() as usize * out_dtype.bytes() as usize)?,
            allocate(rows.saturating_mul(4))?,
        );
        let request = Request {
            q: upload(q)?,
            k: upload(k)?,
            v: upload(v)?,
            out: Operand { address: address(&out), dtype: out_dtype, geometry },
            lse: Some((address(&lse), rows)),
            options,
        };
        Ok(Self { gpu, request, out, lse, _inputs: inputs })
    }

    /// Enqueues the call, and gives the kernel that serves it unless it is empty.
    pub(crate) fn launch(&self, engine: &Engine) -> attn_runtime::Result<Option<Kernel>> {
        // SAFETY: every operand is a buffer that this value owns, of its geometry's size, and all use
        // and release of them is ordered on the one stream.
        Ok(unsafe { engine.launch(&self.gpu.stream, &self.request) }?.map(|choice| choice.kernel))
    }

    /// Waits for the output, and for the log-sum-exp as the bytes of f32.
    pub(crate) fn results(&self) -> Result<(HostTensor, Vec<u8>)> {
        let Operand { dtype, geometry, .. } = self.request.out;
        let download = |memory: &CudaSlice<u8>, bytes: usize| {
            self.gpu.stream.clone_dtoh(&memory.slice(..bytes))
        };
        let bytes = download(&self.out, geometry.span() as usize * dtype.bytes() as usize)?;
        let lse = download(&self.lse, self.request.lse.map_or(0, |(_, rows)| rows * 4))?;
        self.gpu.stream.synchronize().map_err(Failure::from)?;
        Ok((HostTensor { dtype, shape: geometry.shape(), bytes }, lse))
    }
}
