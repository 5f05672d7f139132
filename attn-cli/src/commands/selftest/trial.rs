//! A random problem that uses every option of a kernel, and the buffers that pose it.

use attn_runtime::reference::{Problem, Tensor, gaussian, round_to};
use attn_runtime::request::{Dropout, Role, Splits};
use attn_spec::{Config, Dtype, Layout, Mask, Softmax};
use fastrand::Rng;

use crate::host::{HostCall, HostTensor};

/// Batch, queries, keys, heads and KV heads. A packed batch gets other sequences too.
pub(super) type Shape = [usize; 5];

pub(super) struct Trial {
    pub(super) problem: Problem,
    pub(super) call: HostCall,
    /// What each head of the stored output is to be multiplied by.
    pub(super) out_scale: Vec<f32>,
}

/// A tensor as it is stored, with its real values.
struct Drawn {
    stored: Tensor,
    real: Tensor,
    /// The bytes of its scales, if it has any.
    scales: Option<Vec<u8>>,
}

/// Gaussian values whose size grows by `growth` along the sequence. `block` is the extent of one mxfp8 scale.
fn draw(
    random: &mut Rng,
    dtype: Dtype,
    shape: [usize; 4],
    growth: f64,
    block: [usize; 4],
) -> Drawn {
    let is_fp8 = dtype.bytes() == 1;
    let block =
        if dtype == Dtype::Mxfp8 { block } else { [shape[0], shape[1].max(1), 1, shape[3]] };
    let scales =
        Tensor::from_fn(std::array::from_fn(|axis| shape[axis].div_ceil(block[axis])), |_| {
            match dtype {
                Dtype::Mxfp8 => 2f64.powi(random.i32(-5..-2)),
                Dtype::E4m3 => f64::from(0.05 + 0.1 * random.f32()),
                _ => 1.0,
            }
        });
    let scale_at =
        |[b, s, h, d]: [usize; 4]| scales.row(b / block[0], s / block[1], h)[d / block[3]];
    let stored = Tensor::from_fn(shape, |at| {
        let size = 1.0 + growth * at[1] as f64 / shape[1] as f64;
        round_to(dtype, gaussian(|| random.f64()) * size / scale_at(at))
    });
    let real = Tensor::from_fn(shape, |at @ [b, s, h, d]| stored.row(b, s, h)[d] * scale_at(at));
    let bytes = scales.values.iter().flat_map(|&scale| match dtype {
        Dtype::Mxfp8 => vec![(127.0 + scale.log2()) as u8],
        _ => (scale as f32).to_le_bytes().into(),
    });
    Drawn { scales: is_fp8.then(|| bytes.collect()), stored, real }
}

/// The rows of `tensor` that `tokens` names by sequence and position, and NaN where it names none.
fn lay_out(
    dtype: Dtype,
    tensor: &Tensor,
    [batch, len]: [usize; 2],
    tokens: &[Option<[usize; 2]>],
) -> HostTensor {
    let [.., heads, dim] = tensor.shape;
    let token = |at: &Option<[usize; 2]>| -> Vec<f64> {
        let of_head =
            |head| at.map_or(vec![f64::NAN; dim], |[b, s]| tensor.row(b, s, head).to_vec());
        (0..heads).flat_map(of_head).collect()
    };
    HostTensor::encode(dtype, [batch, len, heads, dim], tokens.iter().flat_map(token))
}

/// The sizes of a tensor's first two axes, and the token at each place.
type Placement = ([usize; 2], Vec<Option<[usize; 2]>>);

fn end_to_end(lens: &[usize], is_packed: bool) -> Placement {
    let tokens: Vec<_> =
        lens.iter().enumerate().flat_map(|(b, &len)| (0..len).map(move |s| Some([b, s]))).collect();
    (if is_packed { [1, tokens.len()] } else { [lens.len(), lens[0]] }, tokens)
}

/// Shuffled pages, and the block table. Its spare entries name no page.
fn in_pages(random: &mut Rng, lens: &[usize], page_size: usize) -> (Placement, Vec<usize>, usize) {
    let width = lens.iter().max().unwrap_or(&0).div_ceil(page_size) + 1;
    let mut pages: Vec<[usize; 2]> = lens
        .iter()
        .enumerate()
        .flat_map(|(b, len)| (0..len.div_ceil(page_size)).map(move |page| [b, page]))
        .collect();
    random.shuffle(&mut pages);
    let mut table = vec![usize::MAX; lens.len() * width];
    pages.iter().enumerate().for_each(|(id, [b, page])| table[b * width + page] = id);
    let slots = pages.iter().flat_map(|&[b, page]| {
        (page * page_size..(page + 1) * page_size).map(move |s| (s < lens[b]).then_some([b, s]))
    });
    (([pages.len(), page_size], slots.collect()), table, width)
}

impl Trial {
    /// `round` picks among the values of the options.
    pub(super) fn new(config: &Config, shape: Shape, round: usize) -> Self {
        let [batch, q_len, kv_len, heads, kv_heads] = shape;
        let random = &mut Rng::with_seed((q_len * kv_len + round) as u64);
        let is_packed = config.layout != Layout::Dense;
        let mut lengths = vec![[q_len, kv_len]; batch];
        if is_packed {
            lengths.splice(1..1, [[0, kv_len / 3], [1, kv_len.div_ceil(2)], [q_len.min(2), 0]]);
        }
        let (batch, qk_dim, v_dim) =
            (lengths.len(), config.head_dim.qk as usize, config.head_dim.v as usize);
        // Keys grow along the sequence, so that maxima keep rising and rows are rescaled late. With
        // int8 scores, the allowance would then be as large as the output.
        let growth = if config.quant == attn_spec::Quant::None { 5.0 } else { 0.5 };
        let q = draw(random, config.dtype, [batch, q_len, heads, qk_dim], 0.0, [1, 1, 1, 32]);
        let k =
            draw(random, config.kv_dtype, [batch, kv_len, kv_heads, qk_dim], growth, [1, 1, 1, 32]);
        let mut v =
            draw(random, config.kv_dtype, [batch, kv_len, kv_heads, v_dim], 0.0, [1, 32, 1, 1]);
        // In latent attention, V is the start of K.
        if qk_dim > v_dim && round % 2 == 1 {
            let start_of =
                |k: &Tensor| Tensor::from_fn(v.real.shape, |[b, s, h, d]| k.row(b, s, h)[d]);
            v = Drawn {
                stored: start_of(&k.stored),
                real: start_of(&k.real),
                scales: k.scales.clone(),
            };
        }

        let [q_lens, kv_lens] =
            [0, 1].map(|side| lengths.iter().map(|both| both[side]).collect::<Vec<_>>());
        let queries = end_to_end(&q_lens, is_packed);
        let (keys, table, table_width) = match config.layout {
            Layout::Paged => in_pages(random, &kv_lens, [256, 1, 16, 5][round % 4]),
            _ => (end_to_end(&kv_lens, is_packed), Vec::new(), 0),
        };
        let store = |dtype, tensor: &Tensor, (axes, tokens): &Placement| {
            lay_out(dtype, tensor, *axes, tokens)
        };
        let mut call = HostCall::new([
            store(config.dtype, &q.stored, &queries),
            store(config.kv_dtype, &k.stored, &keys),
            store(config.kv_dtype, &v.stored, &keys),
        ]);
        let starts = |lens: &[usize]| {
            (0..=lens.len()).map(|count| lens[..count].iter().sum()).collect::<Vec<_>>()
        };
        if config.layout == Layout::Paged {
            call.set_positions(Role::KvLens, kv_lens);
            call.set_positions(Role::BlockTable, table);
            call.options.table_width = table_width;
        } else if is_packed {
            call.set_positions(Role::KvStarts, starts(&kv_lens));
        }
        if is_packed {
            call.set_positions(Role::QStarts, starts(&q_lens));
            [call.options.max_q_len, call.options.max_kv_len] =
                [q_len, kv_len].map(|len| round.is_multiple_of(2).then_some(len));
        }
        let roles = match config.dtype {
            Dtype::Mxfp8 => [Role::QBlockScales, Role::KBlockScales, Role::VBlockScales],
            _ => [Role::QScale, Role::KScale, Role::VScale],
        };
        roles
            .into_iter()
            .zip([q.scales, k.scales, v.scales])
            .for_each(|(role, scales)| call.arrays[role] = scales);

        let mut problem = Problem::new([q.real, k.real, v.real], config.mask);
        problem.lengths = is_packed.then_some(lengths);
        if config.backward {
            let d_out = draw(random, config.dtype, [batch, q_len, heads, v_dim], 0.0, [1; 4]).real;
            call.d_out = Some(store(config.dtype, problem.d_out.insert(d_out), &queries));
        }
        let mut trial = Self { problem, call, out_scale: vec![1.0; heads] };
        trial.add_options(config, random, round);
        trial
    }

    fn add_options(&mut self, config: &Config, random: &mut Rng, round: usize) {
        let Self { problem, call, out_scale } = self;
        let ([batch, q_len, heads, _], kv_len) = (problem.q.shape, problem.k.shape[1]);
        let mut for_each_head = |low: f32, high: f32| {
            (0..heads).map(|_| low + (high - low) * random.f32()).collect::<Vec<_>>()
        };
        if config.mask == Mask::Window {
            problem.window = [
                [Some(0), None],
                [Some(21), Some(5)],
                [None, Some(3)],
                [Some(230), Some(40)],
                [Some(150), Some(0)],
            ][round % 5];
            call.options.window = Some(problem.window);
        }
        if config.alibi {
            call.set_floats(Role::Slopes, problem.slopes.insert(for_each_head(0.005, 0.2)).clone());
        }
        match config.softmax {
            Softmax::Learnable => {
                call.set_floats(Role::Sinks, problem.sinks.insert(for_each_head(-1.0, 9.0)).clone())
            }
            Softmax::OffByOne => problem.sinks = Some(vec![0.0; heads]),
            _ => {}
        }
        if config.out_dtype == Dtype::E4m3 {
            *out_scale = for_each_head(0.1, 0.5);
            call.set_floats(Role::OutScale, out_scale.clone());
        }
        if config.bias {
            let [b, h, s] = [
                [1, 1, 1],
                [batch, heads, q_len],
                [1, heads, q_len],
                [batch, 1, q_len],
                [batch, 1, 1],
            ][round % 5];
            let bias = problem.bias.insert(Tensor::from_fn([b, s, h, kv_len], |_| {
                match random.u8(..20) {
                    0 => f64::NEG_INFINITY,
                    _ => round_to(config.dtype, 2.0 * gaussian(|| random.f64())),
                }
            }));
            let stored =
                Tensor::from_fn([b, h, s, kv_len], |[b, h, s, key]| bias.row(b, s, h)[key]);
            call.bias = Some(HostTensor::encode(config.dtype, stored.shape, stored.values));
        }
        problem.softcap = config.softcap.then_some([2.0, 30.0][round % 2]);
        problem.dropout = config.dropout.then(|| Dropout {
            probability: 0.2,
            seed: random.u64(..),
            offset: random.u64(..),
        });
        (call.options.softcap, call.options.dropout) = (problem.softcap, problem.dropout);
        let splits =
            [Splits::Count(2), Splits::Count(3), Splits::Auto, Splits::Size(128), Splits::Auto]
                [round % 5];
        call.options.splits = config.split_kv.then_some(splits);
    }
}
