//! The call that a file describes.

use attn_spec::inputs::{Access, Element, Method, Options, Role};
use attn_spec::{BlockSide, Config, Dtype, Effect, HeadDim, Key, Layout, Settings, Value};
use safetensors::Dtype as Stored;

use super::file::Input;
use crate::failure::Result;
use crate::host::{HostCall, HostTensor};
use crate::output::tell;

const DENSE: &[&str] = &["batch", "seq", "heads", "dim"];
const PACKED: &[&str] = &["tokens", "heads", "dim"];
const PAGES: &[&str] = &["pages", "page_size", "heads", "dim"];

fn layout_of(input: &Input) -> Layout {
    let is_packed = input.has("cu_seqlens_q") || input.has("cu_seqlens_kv");
    let has_lengths = ["kv_lens", "q_lens", "kv_starts"].iter().any(|name| input.has(name));
    match () {
        _ if input.has("block_table") || (is_packed && input.has("kv_lens")) => Layout::Paged,
        _ if is_packed => Layout::Varlen,
        _ if has_lengths => Layout::Padded,
        _ => Layout::Dense,
    }
}

/// The axes of Q, and those of K and V.
fn axes_of(layout: Layout) -> [&'static [&'static str]; 2] {
    match layout {
        Layout::Paged => [PACKED, PAGES],
        Layout::Varlen => [PACKED; 2],
        _ => [DENSE; 2],
    }
}

/// Q, K and V, and what they say of the kernel.
pub(super) fn read_inputs(input: &Input) -> Result<([HostTensor; 3], Settings)> {
    let layout = layout_of(input);
    let [of_q, of_kv] = axes_of(layout);
    let [q, k, v] =
        [input.tensor("q", of_q)?, input.tensor("k", of_kv)?, input.tensor("v", of_kv)?];
    if q.shape[3] != k.shape[3] && !input.has("k_rope") {
        return Err(input.wrong(format!(
            "q and k must agree in head dim, and have {} and {}",
            q.shape[3], k.shape[3]
        )));
    }
    let has_block_scales = q.dtype == Dtype::E4m3
        && input.has("q_scale")
        && input.view("q_scale")?.dtype().bitsize() == 8;
    let dtype_of = |tensor: &HostTensor| {
        Value::Dtype(if has_block_scales { Dtype::Mxfp8 } else { tensor.dtype })
    };
    let width = |tensor: &HostTensor| tensor.shape[3].try_into().unwrap_or(u32::MAX);
    let settings = Settings::from_iter([
        (Key::Dtype, dtype_of(&q)),
        (Key::KvDtype, dtype_of(&k)),
        (Key::HeadDim, Value::HeadDim(HeadDim { qk: width(&q), v: width(&v) })),
        (Key::Layout, Value::Layout(layout)),
    ]);
    Ok(([q, k, v], settings))
}

/// Whether the file has what `config` needs and nothing that it lacks, for choosing among several.
pub(super) fn suits(input: &Input, config: &Config) -> bool {
    // The tensors have settled the options that their scales go with.
    let is_telling = |method: Method| method.key().effect() != Effect::Tensors;
    let mut arrays = Role::ALL.into_iter().filter(|role| {
        role.access() == Access::Read && role.methods().iter().copied().any(is_telling)
    });
    let scalars_suit = Options::NAMES.iter().all(|&(names, method)| {
        let is_given = names.iter().any(|name| input.has(name));
        // A window may be without either side.
        method.is_none_or(|method| match is_given {
            true => method.is_taken_by(config),
            false => method == Method::Window || !method.is_needed_by(config),
        })
    });
    let tensors = [
        ("bias", config.bias),
        ("attn_mask", config.bool_mask),
        ("block_mask", config.block_mask != BlockSide::None),
        ("d_out", config.backward),
    ];
    arrays.all(|role| match input.has(role.name()) {
        true => role.is_taken_by(config),
        false => !role.is_needed_by(config),
    }) && scalars_suit
        && tensors.into_iter().all(|(name, is_needed)| input.has(name) == is_needed)
        && config.functions.inputs().iter().all(|read| input.has(&read.name))
}

/// Everything else that `config` takes.
pub(super) fn read(input: &Input, inputs: [HostTensor; 3], config: &Config) -> Result<HostCall> {
    let (mut call, mut table_width) = (HostCall::new(inputs), None);
    for role in Role::taken_by(config, Access::Read) {
        if role.is_needed_by(config) || input.has(role.name()) {
            let dtypes: &[Stored] = match role.element() {
                Element::F32 => &[Stored::F32],
                Element::I32 => &[Stored::I32],
                Element::U64 => &[Stored::I64, Stored::U64],
                Element::E8M0 | Element::U8 => &[Stored::U8, Stored::F8_E8M0],
            };
            let array = input.array(role.name(), dtypes, role.extent().axes.len())?;
            call.arrays[role] = Some(array.data().to_vec());
            if role == Role::BlockTable {
                table_width = Some(array.shape()[1]);
            }
        }
    }
    if input.has("k_rope") {
        call.k_rope = Some(input.tensor("k_rope", axes_of(config.layout)[1])?);
    }
    if config.bias {
        call.bias = Some(input.tensor("bias", &["batch", "heads", "q", "kv"])?);
    }
    if config.bool_mask {
        call.attn_mask = Some(input.mask("attn_mask")?);
    }
    if config.block_mask != BlockSide::None {
        call.block_mask = Some((input.mask("block_mask")?, config.block_mask));
    }
    let arrays = config.functions.inputs().iter().map(|read| input.input(read));
    call.functions = (config.functions, arrays.collect::<Result<_>>()?);
    if config.backward && (input.has("d_out") || input.has("d_lse")) {
        read_gradients(input, &mut call, config)?;
    }
    call.options = Options { table_width, ..input.scalars(config)? };
    state_limits(&mut call);
    input.check_all_used().map(|()| call)
}

/// The gradients of the output and, if the file has it, of the log-sum-exp.
fn read_gradients(input: &Input, call: &mut HostCall, config: &Config) -> Result {
    let d_out = call.d_out.insert(input.tensor("d_out", axes_of(config.layout)[0])?);
    if d_out.dtype != config.out_dtype {
        let (dtype, needed) = (d_out.dtype, config.out_dtype);
        return Err(input.wrong(format!("`d_out` is {dtype}, and the output is {needed}")));
    }
    if input.has("d_lse") {
        let needed = call.dims_of(Role::DLse)?;
        let d_lse = input.array("d_lse", &[Stored::F32], needed.len())?;
        if d_lse.shape() != needed {
            let shape = d_lse.shape();
            return Err(input.wrong(format!("`d_lse` is {shape:?}, and `lse` is {needed:?}")));
        }
        call.arrays[Role::DLse] = Some(d_lse.data().to_vec());
    }
    Ok(())
}

/// Gives the call the tightest limits. Lengths and pages that are out of range go to the device as they
/// are, as they would in a server, with a warning of what comes of it.
fn state_limits(call: &mut HostCall) {
    let ([_, q_tokens, ..], [pages, kv_tokens, ..]) = (call.inputs[0].shape, call.inputs[1].shape);
    let warn = |role: Role, sequence: usize| {
        tell(
            "warning",
            format!(
                "`{}` is out of range for sequence {sequence}, whose rows will be NaN",
                role.name()
            ),
        )
    };
    if !call.is_packed() {
        let starts = call.positions(Role::FirstKeys);
        for (role, starts, room) in
            [(Role::QLens, &[][..], q_tokens), (Role::KvLens, &starts, kv_tokens)]
        {
            let is_spoilt = |(sequence, &len): (usize, &i32)| {
                let start = starts.get(sequence).copied().unwrap_or(0);
                start < 0 || len < 0 || start as usize + len as usize > room
            };
            call.positions(role)
                .iter()
                .enumerate()
                .position(is_spoilt)
                .inspect(|&at| warn(role, at));
        }
        return;
    }
    let q_starts = call.positions(Role::QStarts);
    let is_padding = |sequence: usize| matches!(q_starts.get(sequence..), Some([start, end, ..]) if end <= start);
    let longest = |role: Role, spans: Vec<[i32; 2]>, room: usize| {
        let len = |&[start, end]: &[i32; 2]| {
            (0 <= start && start <= end && end as usize <= room).then(|| (end - start) as usize)
        };
        let is_spoilt =
            |&sequence: &usize| len(&spans[sequence]).is_none() && !is_padding(sequence);
        (0..spans.len()).find(is_spoilt).inspect(|&sequence| warn(role, sequence));
        spans.iter().filter_map(len).max().unwrap_or(0)
    };
    let packed = |role, tokens| {
        longest(role, call.positions(role).array_windows().copied().collect(), tokens)
    };
    let (lens, width) = (call.positions(Role::KvLens), call.options.table_width.unwrap_or(0));
    let max_q_len = packed(Role::QStarts, q_tokens).max(1);
    let max_kv_len = packed(Role::KvStarts, kv_tokens).max(longest(
        Role::KvLens,
        lens.iter().map(|&len| [0, len]).collect(),
        width.saturating_mul(kv_tokens),
    ));
    // A window may have left its first pages behind.
    let lacks_a_page = |(row, &len): (&[i32], &i32)| {
        let used = (len.max(0) as usize).div_ceil(kv_tokens.max(1));
        call.options.window.is_none() && row.iter().take(used).any(|&page| page as usize >= pages)
    };
    let table = call.positions(Role::BlockTable);
    table
        .chunks(width.max(1))
        .zip(&lens)
        .position(lacks_a_page)
        .inspect(|&sequence| warn(Role::BlockTable, sequence));
    let by_score = (call.bias.iter().map(|bias| ("the bias", bias.shape, 1)))
        .chain(call.attn_mask.iter().map(|mask| ("attn_mask", mask.shape, 1)))
        .chain(
            call.block_mask.iter().map(|(mask, side)| ("block_mask", mask.shape, side.tokens())),
        );
    for (name, shape @ [.., queries, keys], side) in by_score {
        if (2..max_q_len).contains(&queries.saturating_mul(side))
            || keys.saturating_mul(side) < max_kv_len
        {
            tell(
                "warning",
                format!("{name} is {shape:?}, and the rows of a longer sequence will be NaN"),
            );
        }
    }
    (call.options.max_q_len, call.options.max_kv_len) = (Some(max_q_len), Some(max_kv_len.max(1)));
}
