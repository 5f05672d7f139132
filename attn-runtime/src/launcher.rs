//! One kernel's entry points, loaded, and the calls to the driver that run them.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use attn_spec::params::{Params, TensorMap};
use attn_spec::{Entry, Kernel};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaFunction, DriverError, result, sys};
use cudarc::nvrtc::Ptx;

use crate::program::{Extra, MapLayout, Steps};
use crate::stream::Stream;
use crate::{Error, ErrorKind, Result, tensor_map};

#[derive(Clone, Debug)]
pub(crate) struct Functions([Option<CudaFunction>; Entry::ALL.len()]);

impl Functions {
    pub(crate) fn load(
        context: &Arc<CudaContext>,
        kernel: &Kernel,
        image: Vec<u8>,
    ) -> Result<Self, DriverError> {
        let module = context.load_module(Ptx::from_binary(image))?;
        let mut functions = Self(Default::default());
        for entry in kernel.entries() {
            let function = module.load_function(&kernel.name_of(entry))?;
            let (_, shared_bytes) = kernel.block_of(entry);
            function.set_attribute(
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes as i32,
            )?;
            functions.0[entry as usize] = Some(function);
        }
        Ok(functions)
    }
}

/// Enqueues work on a stream.
pub(crate) struct Launcher<'a> {
    kernel: &'a Kernel,
    functions: &'a Functions,
    stream: Stream<'a>,
}

impl<'a> Launcher<'a> {
    /// # Safety
    ///
    /// Whatever it is asked to launch must touch only memory that is valid for that use until the
    /// work has finished.
    pub(crate) unsafe fn new(
        kernel: &'a Kernel,
        functions: &'a Functions,
        stream: Stream<'a>,
    ) -> Result<Self> {
        stream.context().bind_to_thread()?;
        Ok(Self { kernel, functions, stream })
    }

    /// `arguments` point at the structs that `entry` takes. The driver reads as many as it declares.
    pub(crate) fn enqueue<const N: usize>(
        &self,
        entry: Entry,
        [x, y, z]: [u32; 3],
        mut arguments: [*mut c_void; N],
    ) -> Result<()> {
        if [x, y, z].contains(&0) {
            return Ok(());
        }
        let name = || self.kernel.name_of(entry);
        let function = self.functions.0[entry as usize]
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::NotBuilt, format!("{} was not built", name())))?;
        let (threads, shared_bytes) = self.kernel.block_of(entry);
        // SAFETY: the arguments have the layout that the kernel asserts, block and shared memory are
        // the entry's own, and the caller of `new` vouches for the memory.
        unsafe {
            result::launch_kernel(
                function.cu_function(),
                (x, y, z),
                (threads, 1, 1),
                shared_bytes,
                self.stream.handle(),
                &mut arguments,
            )
        }
        .map_err(|status| Error::driver(&format!("launching {}", name()), status))
    }
}

/// The driver only reads through it.
pub(crate) fn argument<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

impl Steps for Launcher<'_> {
    fn launch(
        &mut self,
        entry: Entry,
        grid: [u32; 3],
        params: &Params,
        extra: Extra,
    ) -> Result<()> {
        let [extra, maps] = match extra {
            Extra::None => [ptr::null_mut(); 2],
            Extra::Maps(maps) => [argument(maps); 2],
            Extra::Plan(plan) => [argument(plan); 2],
            Extra::Sort(sort) => [argument(sort); 2],
            Extra::Quantise(to) => [argument(to); 2],
            Extra::Backward(gradients) => [argument(gradients); 2],
            Extra::BackwardAndMaps(gradients, maps) => [argument(gradients), argument(maps)],
        };
        self.enqueue(entry, grid, [argument(params), extra, maps])
    }

    fn fill(&mut self, address: u64, value: f32, count: usize) -> Result<()> {
        // SAFETY: the caller of `new` vouches for the memory.
        unsafe { sys::cuMemsetD32Async(address, value.to_bits(), count, self.stream.handle()) }
            .result()
            .map_err(|status| Error::driver("filling a buffer", status))
    }

    fn encode(&mut self, layout: &MapLayout) -> Result<TensorMap> {
        tensor_map::encode(layout)
    }
}
