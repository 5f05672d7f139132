//! Gradients through a merge, and so through the log-sum-exp.

use std::ops::Range;
use std::sync::Arc;

use attn::cudarc::driver::{CudaSlice, CudaStream};
use attn::{ErrorKind, Kernel, Mask, Varlen, View, ViewMut, attention_kernel, f16};
use attn_runtime::reference::{Problem, Solution};
use attn_sim::Machine;

use crate::harness::{assert_refused, check, download, gaussian};

#[attention_kernel(variant = "training", head_dim = 64)]
struct Training;

const HEADS: usize = 2;
const DIM: usize = 64;

/// An output with its log-sum-exp, or their gradients.
type Pair = (CudaSlice<f16>, CudaSlice<f32>);

fn view(memory: &CudaSlice<f16>) -> View<'_, f16> {
    View::thd(memory, [memory.len() / HEADS / DIM, HEADS, DIM]).unwrap()
}

fn view_mut(memory: &mut CudaSlice<f16>) -> ViewMut<'_, f16> {
    let tokens = memory.len() / HEADS / DIM;
    ViewMut::thd(memory, [tokens, HEADS, DIM]).unwrap()
}

struct Rig {
    stream: Arc<CudaStream>,
    kernel: Kernel<Training>,
}

impl Rig {
    fn new() -> Self {
        let context = attn::context(0).unwrap();
        Self { stream: context.default_stream(), kernel: Training::load(&context).unwrap() }
    }

    fn halves(&self, values: &[f64]) -> CudaSlice<f16> {
        let halves: Vec<f16> = values.iter().map(|&x| f16::from_f64(x)).collect();
        self.stream.clone_htod(&halves).unwrap()
    }

    /// Full of NaN.
    fn pair(&self, tokens: usize) -> Pair {
        let lse = self.stream.clone_htod(&vec![f32::NAN; tokens * HEADS]).unwrap();
        (self.halves(&vec![f64::NAN; tokens * HEADS * DIM]), lse)
    }

    fn merge_backward(
        &self,
        [first, second]: &[Pair; 2],
        d_out: &CudaSlice<f16>,
        d_lse: Option<&CudaSlice<f32>>,
        [d_first, d_second]: &mut [Pair; 2],
    ) -> attn::Result<()> {
        let [first, second] = [first, second].map(|(out, lse)| (view(out), lse));
        let mut pass = self.kernel.merge_backward(first, second, view(d_out));
        if let Some(d_lse) = d_lse {
            pass = pass.d_lse(d_lse);
        }
        let [d_first, d_second] = [d_first, d_second].map(|(out, lse)| (view_mut(out), lse));
        pass.launch(&self.stream, d_first, d_second)
    }
}

#[test]
fn two_calls_that_are_merged_have_the_gradients_of_one() {
    Machine::with("l4").run_test(|| {
        let (rig, queries, keys) = (Rig::new(), 37, 90);
        let Rig { stream, kernel } = &rig;
        let mut whole = gaussian::<f16>([1, queries, keys, HEADS, HEADS, DIM], Mask::None, 5);
        whole.d_out = Some(whole.q.clone());
        whole.d_lse = Some((0..queries * HEADS).map(|row| 3.0 * (row as f32).sin()).collect());
        let q = rig.halves(&whole.q.values);
        let d_lse = stream.clone_htod(whole.d_lse.as_ref().unwrap()).unwrap();
        let starts = |len: usize| stream.clone_htod(&[0, len as i32]).unwrap();
        let q_starts = starts(queries);
        let inputs = [0..30, 30..keys].map(|own: Range<usize>| {
            let values = own.start * HEADS * DIM..own.end * HEADS * DIM;
            let kv = [&whole.k, &whole.v].map(|all| rig.halves(&all.values[values.clone()]));
            (kv, starts(own.len()))
        });
        let call = |part: usize| {
            let ([k, v], kv_starts) = &inputs[part];
            let lengths = Varlen::new(&q_starts, kv_starts);
            kernel.call(view(&q), view(k), view(v)).varlen(lengths).window(None, None)
        };

        let parts = [0, 1].map(|part| {
            let (mut out, mut lse) = rig.pair(queries);
            call(part).lse(&mut lse).launch(stream, view_mut(&mut out)).unwrap();
            (out, lse)
        });
        let [first, second] = parts.each_ref().map(|(out, lse)| (view(out), lse));
        let (mut out, mut lse) = rig.pair(queries);
        kernel.merge(first, second).lse(&mut lse).launch(stream, view_mut(&mut out)).unwrap();

        let mut of_parts = [(); 2].map(|()| rig.pair(queries));
        rig.merge_backward(&parts, &q, Some(&d_lse), &mut of_parts).unwrap();
        let [[dq, dk, dv], [more_dq, more_dk, more_dv]] = [0, 1].map(|part| {
            let ((out, lse), (d_out, d_lse)) = (&parts[part], &of_parts[part]);
            let pass = call(part).backward(view(out), lse, view(d_out)).d_lse(d_lse);
            let mut workspace = stream.alloc_zeros(pass.workspace_bytes().unwrap()).unwrap();
            let [k, v] = &inputs[part].0;
            let mut gradients = [q.clone(), k.clone(), v.clone()];
            let [dq, dk, dv] = gradients.each_mut().map(view_mut);
            pass.workspace(&mut workspace).launch(stream, dq, dk, dv).unwrap();
            gradients.map(|gradient| download(stream, &gradient))
        });
        let got = Solution {
            out: download(stream, &out),
            lse: download(stream, &lse),
            dq: dq.iter().zip(more_dq).map(|(a, b)| a + b).collect(),
            dk: [dk, more_dk].concat(),
            dv: [dv, more_dv].concat(),
            ..Solution::default()
        };
        check::<f16>(&whole, &got).unwrap();
        assert!(check::<f16>(&Problem { d_lse: None, ..whole }, &got).is_err());
    });
}

#[test]
fn a_part_without_keys_gets_zeros_whatever_it_holds_and_the_other_gets_everything() {
    Machine::with("l4").run_test(|| {
        let rig = Rig::new();
        let (stream, empty, nan) = (&rig.stream, f32::NEG_INFINITY, f64::NAN);
        // Token 0 has both parts, 1 only the first, 2 only the second, and 3 neither.
        let spread = |tokens: [f64; 4]| tokens.map(|x| [x; HEADS * DIM]).concat();
        let by_head = |tokens: [f32; 4]| stream.clone_htod(&tokens.repeat(HEADS)).unwrap();
        let parts = [
            (rig.halves(&spread([1.0, 1.0, nan, nan])), by_head([0.5, 7.0, empty, empty])),
            (rig.halves(&spread([5.0, nan, 5.0, nan])), by_head([0.5, empty, -7.0, empty])),
        ];
        let d_out = rig.halves(&spread([2.0, 2.0, 2.0, nan]));
        let mut of_parts = [(); 2].map(|()| rig.pair(4));
        // A quarter of 64 x 2 x (1 - 5) is -128.
        for (d_lse, of_first, of_second) in [
            (None, [-128.0, 0.0, 0.0, 0.0], [128.0, 0.0, 0.0, 0.0]),
            (Some([6.0, 6.0, 6.0, f32::NAN]), [-125.0, 6.0, 0.0, 0.0], [131.0, 0.0, 6.0, 0.0]),
        ] {
            rig.merge_backward(&parts, &d_out, d_lse.map(by_head).as_ref(), &mut of_parts).unwrap();
            let [first, second] = of_parts
                .each_ref()
                .map(|(out, lse)| (download(stream, out), download(stream, lse)));
            assert_eq!(first, (spread([1.0, 2.0, 0.0, 0.0]), of_first.repeat(HEADS)));
            assert_eq!(second, (spread([1.0, 0.0, 2.0, 0.0]), of_second.repeat(HEADS)));
        }

        let mut refused = |second: Pair, words| {
            of_parts[1] = second;
            let result = rig.merge_backward(&parts, &d_out, None, &mut of_parts);
            assert_refused(result, ErrorKind::InvalidArgument, words);
        };
        refused(rig.pair(3), "the second part's d_out is [1, 3, 2, 64]");
        refused((rig.pair(4).0, rig.pair(3).1), "the second part's d_lse has 6 elements");
    });
}
