//! Capture and replay.

use std::sync::Arc;

use attn_sim::Machine;
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL;
use cudarc::driver::{
    CudaContext, CudaGraph, CudaStream, DriverError, LaunchConfig, PushKernelArg, result, sys,
};
use cudarc::nvrtc::Ptx;

use crate::kernel;

fn streams() -> [Arc<CudaStream>; 2] {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: these tests order their streams themselves.
    unsafe { context.disable_event_tracking() };
    [(); 2].map(|()| context.new_stream().unwrap())
}

fn end(stream: &Arc<CudaStream>) -> Result<CudaGraph, CUresult> {
    stream
        .end_capture(sys::CUgraphInstantiate_flags(0))
        .map(Option::unwrap)
        .map_err(|error| error.0)
}

#[test]
fn captured_work_runs_at_each_replay_and_not_before_and_may_fork() {
    Machine::with("l4").run_test(|| {
        let [stream, other] = streams();
        let ptx = kernel(
            "sm_80",
            "ld.global.u32 r0, [own]; mad.lo.u32 r0, r0, 2, 1; st.global.u32 [own], r0;",
        );
        let function = stream
            .context()
            .load_module(Ptx::from_src(ptx))
            .unwrap()
            .load_function("test")
            .unwrap();
        let (mut word, mut copy) =
            (stream.alloc_zeros::<u32>(1).unwrap(), stream.alloc_zeros::<u32>(1).unwrap());
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

        stream.begin_capture(GLOBAL).unwrap();
        // SAFETY: the kernel takes one pointer, and the simulator checks every access.
        unsafe { stream.launch_builder(&function).arg(&mut word).launch(one) }.unwrap();
        other.join(&stream).unwrap();
        other.memcpy_dtod(&word, &mut copy).unwrap();
        stream.join(&other).unwrap();
        let graph = end(&stream).unwrap();

        assert_eq!(stream.clone_dtoh(&copy).unwrap(), [0]);
        stream.memcpy_htod(&[10], &mut word).unwrap();
        (0..2).for_each(|_| graph.launch().unwrap());
        assert_eq!(stream.clone_dtoh(&copy).unwrap(), [43]);
    });
}

#[test]
fn allocating_or_waiting_spoils_a_capture_and_the_stream_then_works_again() {
    Machine::with("l4").run_test(|| {
        let [stream, other] = streams();
        let mut word = stream.alloc_zeros::<u32>(1).unwrap();
        let earlier = other.record_event(None).unwrap();
        let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
        type Act<'a> = &'a dyn Fn() -> Result<(), DriverError>;
        let acts: [(Act, CUresult); 8] = [
            (&|| stream.alloc_zeros::<u8>(1).map(drop), unsupported),
            // SAFETY: nothing is allocated.
            (&|| unsafe { result::malloc_sync(1) }.map(drop), unsupported),
            (
                &|| stream.context().load_module(Ptx::from_src(kernel("sm_80", ""))).map(drop),
                unsupported,
            ),
            (&|| stream.synchronize(), unsupported),
            (&|| stream.context().synchronize(), unsupported),
            (&|| stream.record_event(None)?.synchronize(), unsupported),
            (&|| stream.clone_dtoh(&word).map(drop), unsupported),
            (&|| stream.wait(&earlier), CUDA_ERROR_STREAM_CAPTURE_ISOLATION),
        ];
        for (act, status) in acts {
            stream.begin_capture(GLOBAL).unwrap();
            assert_eq!(act().unwrap_err().0, status);
            assert_eq!(end(&stream).err(), Some(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
        }

        stream.begin_capture(GLOBAL).unwrap();
        other.join(&stream).unwrap();
        other.memset_zeros(&mut word).unwrap();
        assert_eq!(end(&stream).err(), Some(CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        assert_eq!(
            stream.context().default_stream().begin_capture(GLOBAL).unwrap_err().0,
            unsupported
        );
        assert_eq!(stream.clone_dtoh(&word).unwrap(), [0]);
    });
}
