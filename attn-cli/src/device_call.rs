//! One call with its memory on the device, ready to launch any number of times.

use attn_runtime::cudarc::driver::{CudaSlice, DevicePtr, result};
use attn_runtime::engine::Engine;
use attn_runtime::request::{Array, Output, Request, Role};
use attn_spec::inputs::Access;
use attn_spec::{Config, Kernel};

use crate::failure::Result;
use crate::gpu::Gpu;
use crate::host::{BSHD, HostCall, HostTensor};

pub(crate) struct DeviceCall<'a> {
    gpu: &'a Gpu,
    engine: &'a Engine,
    forward: Request,
    backward: Option<Request>,
    memory: Memory<'a>,
}

/// Buffers that live as long as a call.
struct Memory<'a> {
    gpu: &'a Gpu,
    inputs: Vec<CudaSlice<u8>>,
    outputs: Vec<(Output, CudaSlice<u8>)>,
}

impl Memory<'_> {
    /// Full of NaN, so that whatever a kernel leaves unwritten shows.
    fn allocate(&self, bytes: usize) -> Result<(u64, CudaSlice<u8>)> {
        let stream = &self.gpu.stream;
        // SAFETY: it is filled before anything else can use it. A driver without memory pools refuses
        // an empty allocation, hence the extra byte.
        let memory = unsafe { stream.alloc::<u8>(bytes.max(1)) }?;
        let address = memory.device_ptr(stream).0;
        // SAFETY: these are the bytes just allocated.
        unsafe { result::memset_d8_async(address, 0xff, memory.len(), stream.cu_stream()) }?;
        Ok((address, memory))
    }

    fn scratch(&mut self, len: usize) -> Result<Array> {
        let (address, memory) = self.allocate(len)?;
        self.inputs.push(memory);
        Ok(Array { address, len })
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let (address, mut memory) = self.allocate(bytes.len())?;
        self.gpu.stream.memcpy_htod(bytes, &mut memory)?;
        self.inputs.push(memory);
        Ok(address)
    }

    fn attach(&mut self, request: &mut Request, outputs: Vec<Output>) -> Result {
        for output in outputs {
            let (address, memory) = self.allocate(bytes_of(&output))?;
            request.attach(&output, address);
            self.outputs.push((output, memory));
        }
        Ok(())
    }
}

fn bytes_of(output: &Output) -> usize {
    output.elements().saturating_mul(output.dtype.bytes() as usize)
}

impl<'a> DeviceCall<'a> {
    /// With every result that `config` offers.
    pub(crate) fn new(
        gpu: &'a Gpu,
        engine: &'a Engine,
        config: &Config,
        call: &HostCall,
    ) -> Result<Self> {
        let mut memory = Memory { gpu, inputs: Vec::new(), outputs: Vec::new() };
        let mut forward = call.request(|bytes| memory.upload(bytes))?;
        let d_lse = forward.arrays[Role::DLse].take();
        let statistics =
            [Access::Saved, Access::Statistic].map(|access| Role::taken_by(config, access));
        let outputs =
            forward.forward_outputs(config.out_dtype, statistics.into_iter().flatten())?;
        memory.attach(&mut forward, outputs)?;

        let mut backward = None;
        if let Some(d_out) = &call.d_out {
            let d_out = d_out.operand(memory.upload(&d_out.bytes)?, BSHD)?;
            let request = backward.insert(forward.backward(d_out));
            request.arrays[Role::DLse] = d_lse;
            let mut outputs = request.backward_outputs()?;
            outputs.extend(request.d_bias_output()?.filter(|_| config.bias_grad));
            memory.attach(request, outputs)?;
        }
        for request in [&mut forward].into_iter().chain(&mut backward) {
            request.arrays[Role::Workspace] =
                Some(memory.scratch(engine.selector().workspace_bytes(request)?)?);
        }
        Ok(Self { gpu, engine, forward, backward, memory })
    }

    /// The forward request, and the backward one if the call has one.
    pub(crate) fn requests(&self) -> impl Iterator<Item = &Request> {
        [&self.forward].into_iter().chain(&self.backward)
    }

    fn launch(&self, request: &Request) -> attn_runtime::Result<Kernel> {
        // SAFETY: every operand is a buffer that this value owns, of its geometry's size, and all use
        // and release of them is ordered on the one stream.
        Ok(unsafe { self.engine.launch(&self.gpu.stream, request) }?.kernel)
    }

    /// Enqueues the forward pass, and gives the kernel that serves it.
    pub(crate) fn forward(&self) -> attn_runtime::Result<Kernel> {
        self.launch(&self.forward)
    }

    /// Enqueues the backward pass, if the call has one.
    pub(crate) fn backward(&self) -> attn_runtime::Result<()> {
        self.backward.iter().try_for_each(|request| self.launch(request).map(drop))
    }

    /// Waits for the results, and gives each with its values, in whose shape the leading axes that it lacks are 1.
    pub(crate) fn results(&self) -> Result<Vec<(Output, HostTensor)>> {
        let download = |(output, memory): &(Output, CudaSlice<u8>)| {
            let bytes = self.gpu.stream.clone_dtoh(&memory.slice(..bytes_of(output)))?;
            let mut shape = [1; 4];
            shape[4 - output.dims.len()..].copy_from_slice(&output.dims);
            Ok((output.clone(), HostTensor { dtype: output.dtype, shape, bytes }))
        };
        let results = self.memory.outputs.iter().map(download).collect::<Result<_>>()?;
        self.gpu.stream.synchronize()?;
        Ok(results)
    }
}
