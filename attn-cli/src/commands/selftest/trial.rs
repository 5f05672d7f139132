//! A random problem that uses every option of a kernel, and the buffers that pose it.

use std::ops::Range;

use attn_runtime::reference::{Problem, Tensor, Used, gaussian, round_to};
use attn_spec::inputs::{Access, Methods, Options, Role, Splits};
use attn_spec::{Config, Dtype, Layout, Softmax};
use fastrand::Rng;

use super::cases::Case;
use super::masks;
use crate::failure::Result;
use crate::host::{HostCall, HostTensor};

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

impl Drawn {
    /// Gives each channel a mean, and rounds to 32nds. Sums of those are exact in f32 in any order, so the kernel
    /// subtracts the same mean as the reference, and no element rounds to 4 bits the other way.
    fn prepare_for_smoothing(&mut self, dtype: Dtype) {
        for (index, value) in self.stored.values.iter_mut().enumerate() {
            let mean = (index % self.real.shape[3] % 5) as f64 / 4.0 - 0.5;
            *value = round_to(dtype, ((*value + mean) * 32.0).round() / 32.0);
        }
        self.real = self.stored.clone();
    }
}

/// The distribution of a tensor's values.
#[derive(Clone, Copy)]
struct Spread {
    mean: f64,
    deviation: f64,
    /// What is added to the deviation from the start of a sequence to its end.
    growth: f64,
}

const STANDARD: Spread = Spread { mean: 0.0, deviation: 1.0, growth: 0.0 };

/// Gaussian values. `block` is the extent of one mxfp8 scale.
fn draw(
    random: &mut Rng,
    dtype: Dtype,
    shape: [usize; 4],
    Spread { mean, deviation, growth }: Spread,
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
    let [batch, tokens, heads, dim] = shape;
    let zeros = || Tensor { shape, values: vec![0.0; shape.iter().product()] };
    let (mut stored, mut real) = (zeros(), zeros());
    for row in 0..batch * tokens * heads {
        let [b, s, h] = [row / heads / tokens, row / heads % tokens, row % heads];
        let size = deviation + growth * s as f64 / tokens as f64;
        for (index, &scale) in scales.row(b / block[0], s / block[1], h).iter().enumerate() {
            for at in row * dim + index * block[3]..row * dim + dim.min((index + 1) * block[3]) {
                let value = round_to(dtype, (mean + gaussian(|| random.f64()) * size) / scale);
                (stored.values[at], real.values[at]) = (value, value * scale);
            }
        }
    }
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
    let (mut values, nans) = (Vec::with_capacity(tokens.len() * heads * dim), vec![f64::NAN; dim]);
    for at in tokens {
        for head in 0..heads {
            values.extend_from_slice(at.map_or(&nans, |[b, s]| tensor.row(b, s, head)));
        }
    }
    HostTensor::encode(dtype, [batch, len, heads, dim], values)
}

/// The sizes of a tensor's first two axes, and the token at each place.
type Placement = ([usize; 2], Vec<Option<[usize; 2]>>);

fn end_to_end(lens: &[usize], is_packed: bool) -> Placement {
    let tokens: Vec<_> =
        lens.iter().enumerate().flat_map(|(b, &len)| (0..len).map(move |s| Some([b, s]))).collect();
    (if is_packed { [1, tokens.len()] } else { [lens.len(), lens[0]] }, tokens)
}

/// Dense rows of `len`, in which each sequence has only the positions that `range_of` gives it.
fn padded(used: &[Used], len: usize, range_of: fn(&Used) -> Range<usize>) -> Placement {
    let row = |(b, one)| (0..len).map(move |s| range_of(one).contains(&s).then_some([b, s]));
    ([used.len(), len], used.iter().enumerate().flat_map(row).collect())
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
    /// A packed or padded batch gets sequences of other lengths too, unless the case is a long sum.
    pub(super) fn new(config: &Config, case: Case) -> Result<Self> {
        let Case { shape: [batch, q_len, kv_len, heads, kv_heads], round, is_long_sum, .. } = case;
        let random = &mut Rng::with_seed((q_len * kv_len + round) as u64);
        let is_packed = matches!(config.layout, Layout::Varlen | Layout::Paged);
        let mut lengths = vec![[q_len, kv_len]; batch];
        if config.layout != Layout::Dense && !is_long_sum {
            lengths.splice(1..1, [[0, kv_len / 3], [1, kv_len.div_ceil(2)], [q_len.min(2), 0]]);
        }
        let (batch, qk_dim, v_dim) =
            (lengths.len(), config.head_dim.qk as usize, config.head_dim.v as usize);
        // Keys grow along the sequence, so that maxima keep rising and rows are rescaled late. With
        // int8 scores, the allowance would then be as large as the output.
        let growth = if config.quant == attn_spec::Quant::None { 5.0 } else { 0.5 };
        let (of_k, of_v) = match is_long_sum {
            true => (STANDARD, Spread { mean: 1.0, deviation: 0.5, ..STANDARD }),
            false => (Spread { growth, ..STANDARD }, STANDARD),
        };
        let mut q =
            draw(random, config.dtype, [batch, q_len, heads, qk_dim], STANDARD, [1, 1, 1, 32]);
        let mut k =
            draw(random, config.kv_dtype, [batch, kv_len, kv_heads, qk_dim], of_k, [1, 1, 1, 32]);
        if config.quant == attn_spec::Quant::Nvfp4 {
            [&mut q, &mut k]
                .into_iter()
                .for_each(|drawn| drawn.prepare_for_smoothing(config.dtype));
        }
        let mut v =
            draw(random, config.kv_dtype, [batch, kv_len, kv_heads, v_dim], of_v, [1, 32, 1, 1]);
        // In latent attention, V is the start of K. In mxfp8 their blocks run along different axes.
        if qk_dim > v_dim && round % 2 == 1 && config.dtype != Dtype::Mxfp8 {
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
        let padding =
            (config.layout == Layout::Padded).then(|| masks::padding(&lengths, kv_len, case));
        let queries = match &padding {
            Some(used) => padded(used, q_len, |one| 0..one.queries),
            None => end_to_end(&q_lens, is_packed),
        };
        let (keys, table, table_width) = match (config.layout, &padding) {
            (_, Some(used)) => {
                (padded(used, kv_len, |one| one.first_key..one.first_key + one.keys), Vec::new(), 0)
            }
            (Layout::Paged, _) => in_pages(random, &kv_lens, [256, 1, 16, 5][round % 4]),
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
        call.options = Options::example(Methods::taken_by(config), round);
        let starts = |lens: &[usize]| {
            (0..=lens.len()).map(|count| lens[..count].iter().sum()).collect::<Vec<_>>()
        };
        if config.layout == Layout::Paged {
            call.set_positions(Role::KvLens, kv_lens);
            call.set_positions(Role::BlockTable, table);
            call.options.table_width = Some(table_width);
        } else if let Some(used) = &padding {
            call.set_positions(Role::KvLens, kv_lens);
            if used.iter().any(|one| one.queries != q_len) {
                call.set_positions(Role::QLens, used.iter().map(|one| one.queries));
            }
            if used.iter().any(|one| one.first_key != 0) {
                call.set_positions(Role::FirstKeys, used.iter().map(|one| one.first_key));
            }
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
        (problem.lengths, problem.padding) = (is_packed.then_some(lengths), padding);
        if config.backward {
            let d_out =
                draw(random, config.dtype, [batch, q_len, heads, v_dim], STANDARD, [1; 4]).real;
            call.d_out = Some(store(config.dtype, problem.d_out.insert(d_out), &queries));
        }
        let mut trial = Self { problem, call, out_scale: vec![1.0; heads] };
        trial.add_options(config, random, case)?;
        masks::add(&mut trial.problem, &mut trial.call, config, random, case);
        Ok(trial)
    }

    fn add_options(&mut self, config: &Config, random: &mut Rng, case: Case) -> Result {
        let Case { round, is_long_sum, .. } = case;
        let Self { problem, call, out_scale } = self;
        let ([batch, q_len, heads, _], kv_len) = (problem.q.shape, problem.k.shape[1]);
        if is_long_sum {
            // Every key counts, and all are in one sum.
            call.options.window = call.options.window.and(Some([Some(kv_len), Some(0)]));
            call.options.splits = call.options.splits.and(Some(Splits::Count(1)));
        }
        problem.give_scalars(&call.options);
        if config.softmax == Softmax::OffByOne {
            problem.sinks = Some(vec![0.0; heads]);
        }
        for role in Role::taken_by(config, Access::Read) {
            // The scales of inputs were drawn with those.
            let Some([low, high]) = role.example().filter(|_| !call.arrays.has(role)) else {
                continue;
            };
            let flatten =
                if is_long_sum && role == Role::Slopes { high * kv_len as f32 } else { 1.0 };
            let draw = |_| (low + (high - low) * random.f32()) / flatten;
            let values: Vec<f32> = (0..call.len_of(role)?).map(draw).collect();
            call.set_floats(role, values.clone());
            match role {
                Role::OutScale => *out_scale = values,
                _ => problem.give_array(role, values),
            }
        }
        if config.bias {
            let [b, h, s] = [
                [1, 1, 1],
                [batch, heads, q_len],
                [1, heads, q_len],
                [batch, 1, q_len],
                [batch, if config.bias_grad { heads } else { 1 }, 1],
            ][round % 5];
            let bias = problem.bias.insert(Tensor::from_fn([b, s, h, kv_len], |_| {
                match random.u8(..20) {
                    // A function may make NaN of it.
                    0 if !config.score => f64::NEG_INFINITY,
                    _ => round_to(config.dtype, 2.0 * gaussian(|| random.f64())),
                }
            }));
            let stored =
                Tensor::from_fn([b, h, s, kv_len], |[b, h, s, key]| bias.row(b, s, h)[key]);
            call.bias = Some(HostTensor::encode(config.dtype, stored.shape, stored.values));
        }
        Ok(())
    }
}
