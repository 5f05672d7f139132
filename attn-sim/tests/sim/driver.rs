//! What the stand-in refuses, as a driver would.

use attn_sim::Machine;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MAX_SHARED;
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::{CudaContext, DevicePtr, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;

use crate::{kernel, launch};

fn load(ordinal: usize, image: Ptx) -> CUresult {
    CudaContext::new(ordinal)
        .unwrap()
        .load_module(image)
        .map_or_else(|error| error.0, |_| CUDA_SUCCESS)
}

/// `kernel` through the real ptxas of CUDA 13.0.
fn cubin(target: &str, flags: &[&str]) -> Ptx {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("k.ptx"), kernel(target, "").replace("8.8", "9.0")).unwrap();
    let (_, ptxas) = xtask::tools::assemblers().unwrap().pop().unwrap();
    xtask::run(
        std::process::Command::new(ptxas)
            .args(["k.ptx", "-o", "k.cubin", "-arch", target])
            .args(flags)
            .current_dir(&folder),
    )
    .unwrap();
    Ptx::from_binary(std::fs::read(folder.path().join("k.cubin")).unwrap())
}

#[test]
fn code_loads_only_on_the_devices_that_it_is_for() {
    Machine::with("a100,sm_87,l4,h100,b200,sm_103,rtx5090").run_test(|| {
        let takers = |image: Ptx| {
            (0..7)
                .map(|ordinal| if load(ordinal, image.clone()) == CUDA_SUCCESS { 'x' } else { '.' })
                .collect::<String>()
        };
        for (target, as_cubin, as_ptx) in [
            ("sm_80", "x.x....", "xxxxxxx"),
            ("sm_89", "..x....", "..xxxxx"),
            ("sm_90a", "...x...", "...x..."),
            ("sm_100f", "....xx.", "....xx."),
            ("sm_100a", "....x..", "....x.."),
        ] {
            assert_eq!(
                (takers(cubin(target, &["-lineinfo"])), takers(Ptx::from_src(kernel(target, "")))),
                (as_cubin.into(), as_ptx.into()),
                "{target}"
            );
        }
        assert_eq!(load(0, cubin("sm_89", &["-lineinfo"])), CUDA_ERROR_NO_BINARY_FOR_GPU);
        assert_eq!(load(0, cubin("sm_80", &[])), CUDA_ERROR_NOT_SUPPORTED);
    });
}

#[test]
fn an_older_driver_refuses_newer_code() {
    Machine { driver: (12, 8), ..Machine::with("l4") }.run_test(|| {
        assert_eq!(load(0, cubin("sm_89", &["-lineinfo"])), CUDA_ERROR_INVALID_IMAGE);
        assert_eq!(load(0, Ptx::from_src(kernel("sm_89", ""))), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
        assert_eq!(load(0, Ptx::from_src(kernel("sm_89", "").replace("8.8", "8.7"))), CUDA_SUCCESS);
    });
}

#[test]
fn launches_keep_to_the_limits_of_grids_blocks_and_shared_memory() {
    Machine::with("l4").run_test(|| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.default_stream();
        let function = context
            .load_module(Ptx::from_src(kernel("sm_89", "")))
            .unwrap()
            .load_function("test")
            .unwrap();
        let accepts = |grid_dim, block_dim, shared_mem_bytes| {
            // SAFETY: the kernel touches no memory.
            unsafe {
                stream.launch_builder(&function).arg(&0u64).launch(LaunchConfig {
                    grid_dim,
                    block_dim,
                    shared_mem_bytes,
                })
            }
            .is_ok()
        };
        let one = (1, 1, 1);
        assert!(
            accepts((1, 65_535, 1), one, 0)
                && !accepts((1, 65_536, 1), one, 0)
                && !accepts((0, 1, 1), one, 0)
        );
        assert!(
            accepts(one, (16, 1, 64), 0)
                && !accepts(one, (1, 1, 65), 0)
                && !accepts(one, (33, 32, 1), 0)
        );
        // The kernel has 1,024 B of its own.
        assert!(accepts(one, one, 48_128) && !accepts(one, one, 48_129));
        assert!(
            function.set_attribute(MAX_SHARED, 100_353).is_err()
                && function.set_attribute(MAX_SHARED, 100_352).is_ok()
        );
        assert!(accepts(one, one, 100_352) && !accepts(one, one, 100_353));

        let greedy = kernel("sm_89", "").replace("address) {", "address) .maxnreg 128 {");
        assert_eq!(launch(&greedy, 1, 544), Err(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES));
    });
}

#[test]
fn memory_is_lazy_and_bounded() {
    Machine::with("l4").run_test(|| {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let mut huge = stream.alloc_zeros::<u8>(20 << 30).unwrap();
        stream.memcpy_htod(&[7u8], &mut huge.slice_mut(19 << 30..)).unwrap();
        assert_eq!(
            stream.clone_dtoh(&huge.slice((19 << 30) - 1..(19 << 30) + 2)).unwrap(),
            [0, 7, 0]
        );
        assert_eq!(stream.alloc_zeros::<u8>(5 << 30).unwrap_err().0, CUDA_ERROR_OUT_OF_MEMORY);
    });
}

#[test]
fn streams_that_were_never_ordered_do_not_look_as_if_they_were() {
    Machine::with("l4").run_test(|| {
        let context = CudaContext::new(0).unwrap();
        let (writer, reader) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let mut word = writer.alloc_zeros::<u32>(1).unwrap();
        let address = word.device_ptr(&writer).0;
        context.synchronize().unwrap();
        writer.memcpy_htod(&[1u32], &mut word).unwrap();
        let mut stale = [9u32];
        // SAFETY: the word is allocated, and the copy is over when the call returns.
        unsafe { result::memcpy_dtoh_async(&mut stale, address, reader.cu_stream()) }.unwrap();
        assert_eq!((stale[0], reader.clone_dtoh(&word).unwrap()[0]), (0, 1));
    });
}
