//! Dropout whose seed and offset are on the device.

use attn::cudarc::driver::{CudaSlice, sys};
use attn::{ErrorKind, Mask, View, ViewMut, attention_kernel, f16};
use attn_runtime::reference::{Problem, Solution, Tensor};
use attn_runtime::request::Dropout;
use attn_sim::Machine;

use crate::harness::{assert_refused, download, gaussian};

#[attention_kernel(variant = "options")]
struct Everything;

#[test]
fn a_replayed_graph_draws_the_mask_of_the_state_that_it_finds_in_both_passes() {
    Machine::with("l4").run_test(|| {
        let context = attn::context(0).unwrap();
        // SAFETY: there is one stream.
        unsafe { context.disable_event_tracking() };
        let (stream, kernel) = (context.new_stream().unwrap(), Everything::load(&context).unwrap());
        let shape = [1, 40, 1, 64];
        let plain = gaussian::<f16>([1, 40, 40, 1, 1, 64], Mask::None, 1);
        let upload = |tensor: &Tensor| {
            let halves: Vec<f16> = tensor.values.iter().map(|&x| f16::from_f64(x)).collect();
            stream.clone_htod(&halves).unwrap()
        };
        let memory = [&plain.q, &plain.k, &plain.v].map(upload);
        let [q, k, v] = memory.each_ref().map(|memory| View::bshd(memory, shape).unwrap());
        let (zeros, zero) = (stream.alloc_zeros(40).unwrap(), stream.alloc_zeros(1).unwrap());
        let (seed, offset) = (u64::MAX, 0xffff_fffe);
        let call = || {
            (kernel.call(q, k, v).window(None, None).softcap(30.0).alibi(&zero).sinks(&zero))
                .bias(View::bhsd(&zeros, [1, 1, 1, 40]).unwrap())
                .dropout(0.25, seed, offset)
        };
        let [mut out, mut dq, mut dk, mut dv] = [(); 4].map(|()| memory[0].clone());
        let mut lse = stream.alloc_zeros::<f32>(40).unwrap();
        let mut state = stream.alloc_zeros::<u64>(2).unwrap();
        let bytes = call().backward(q, &lse, k).workspace_bytes().unwrap();
        let mut workspace = stream.alloc_zeros::<u8>(bytes).unwrap();
        fn to(memory: &mut CudaSlice<f16>) -> ViewMut<'_, f16> {
            ViewMut::bshd(memory, [1, 40, 1, 64]).unwrap()
        }
        assert_refused(
            call().dropout_state(&state.slice(1..)).launch(&stream, to(&mut out)),
            ErrorKind::InvalidArgument,
            "dropout_state has 1 elements, and needs 2",
        );

        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        call().dropout_state(&state).lse(&mut lse).launch(&stream, to(&mut out)).unwrap();
        (call().dropout_state(&state).backward(View::bshd(&out, shape).unwrap(), &lse, k))
            .workspace(&mut workspace)
            .launch(&stream, to(&mut dq), to(&mut dk), to(&mut dv))
            .unwrap();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();

        // The sums wrap, and carry into the high words.
        let outs = [[0, 0], [0, 3], [5, 3]].map(|words| {
            stream.memcpy_htod(&words, &mut state).unwrap();
            graph.launch().unwrap();
            let [out, dq, dk, dv] = [&out, &dq, &dk, &dv].map(|x| download(&stream, x));
            let lse = download(&stream, &lse);
            let got = Solution { out, lse, dq, dk, dv, ..Solution::default() };
            let (seed, offset) = (seed.wrapping_add(words[0]), offset + words[1]);
            let problem = Problem {
                softcap: Some(30.0),
                sinks: Some(vec![0.0]),
                dropout: Some(Dropout { probability: 0.25, seed, offset }),
                d_out: Some(plain.k.clone()),
                ..plain.clone()
            };
            let config = attn_spec::Config::new(attn::Dtype::F16, 64.into());
            problem.check(&attn_spec::Config { softcap: true, ..config }, &got).unwrap();
            got.out
        });
        assert!(outs[0] != outs[1] && outs[1] != outs[2]);
    });
}
