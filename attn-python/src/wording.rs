//! The text that stands for a call's options in an operator's arguments.
//!
//! It has an item for each option. `name=word` holds its own value. `name:tensor`, `name:real` and `name:integer`
//! take the next value from the list of that kind. So the operators' schemas name no option, and a text is read
//! once however often it is used. Names that begin with `+` say what else the operator gives.

use attn_runtime::request::{Key, Role};
use attn_spec::function::{Functions, InputType};
use attn_spec::inputs::Access;
use attn_spec::text::{list, quote, unknown};
use attn_spec::{BlockSide, Settings, Value};

use crate::error::{Error, Result, require};
use crate::route::Modes;
use crate::tensor::{Axes, Kind};

const BETWEEN: char = '\x1f';

/// What a tensor among the options is for.
pub(crate) enum Slot {
    /// The roles that have its name. Its dtype decides among them.
    Array(Vec<Role>),
    Bias,
    AttnMask,
    BlockMask,
    KRope,
    SortedTiles,
    Input(String, InputType),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Real {
    Softcap,
    Dropout,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Integer {
    WindowLeft,
    WindowRight,
    MaxQLen,
    MaxKvLen,
    Splits,
    SplitSize,
    Seed,
    Offset,
    SortedForForward,
    SortedForBackward,
}

const REALS: &[(&str, Real)] = &[("softcap", Real::Softcap), ("dropout", Real::Dropout)];

const INTEGERS: &[(&str, Integer)] = &[
    ("window[0]", Integer::WindowLeft),
    ("window[1]", Integer::WindowRight),
    ("max_q_len", Integer::MaxQLen),
    ("max_kv_len", Integer::MaxKvLen),
    ("splits", Integer::Splits),
    ("split_size", Integer::SplitSize),
    ("seed", Integer::Seed),
    ("offset", Integer::Offset),
    ("sorted_tiles[1]", Integer::SortedForForward),
    ("sorted_tiles[2]", Integer::SortedForBackward),
];

/// The keys of a variant that a call names. The others follow from what it is given.
const KEYS: &[Key] = &[Key::Mask, Key::Softmax, Key::Quant, Key::Accum, Key::Family];

/// The options that are words, beside [`KEYS`], and the tensors that are no arrays.
const OTHERS: &[&str] = &[
    "axes",
    "out_order",
    "out_dtype",
    "window",
    "block_size",
    "visible",
    "score",
    "inputs",
    "otherwise",
    "mode_by_gpu",
    "for_backward",
    "deterministic",
    "sorted_tiles",
    "bias",
    "attn_mask",
    "block_mask",
    "k_rope",
    "scale",
];

/// A text, read.
#[derive(Default)]
pub(crate) struct Wording {
    pub(crate) axes: Option<Axes>,
    pub(crate) out_order: Option<Axes>,
    /// As torch names it.
    pub(crate) out_dtype: Option<String>,
    pub(crate) chosen: Settings,
    pub(crate) modes: Modes,
    pub(crate) functions: Functions,
    pub(crate) block_side: Option<BlockSide>,
    pub(crate) has_window: bool,
    pub(crate) splits_automatically: bool,
    pub(crate) gives_lse: bool,
    pub(crate) gives_max_logit: bool,
    pub(crate) gives_d_bias: bool,
    pub(crate) is_training: bool,
    /// Whether it says `deterministic=false`.
    pub(crate) is_unordered: bool,
    pub(crate) tensors: Vec<(String, Slot)>,
    pub(crate) reals: Vec<Real>,
    pub(crate) integers: Vec<(&'static str, Integer)>,
}

impl Wording {
    pub(crate) fn read(text: &str) -> Result<Self> {
        let (mut wording, mut expressions) = (Self::default(), [None; 2]);
        for item in text.split(BETWEEN).filter(|item| !item.is_empty()) {
            let (name, rest) = item.split_at(item.find(['=', ':']).unwrap_or(item.len()));
            match (name, rest.strip_prefix('=')) {
                ("visible", Some(expression)) => expressions[0] = Some(expression),
                ("score", Some(expression)) => expressions[1] = Some(expression),
                (_, Some(word)) => wording.word(name, word)?,
                (_, None) => wording.value(name, rest.trim_start_matches(':'))?,
            }
        }
        let inputs = Vec::from_iter(wording.tensors.iter().filter_map(|(_, slot)| match slot {
            Slot::Input(name, element) => Some((name.as_str(), element.name())),
            _ => None,
        }));
        if expressions != [None; 2] || !inputs.is_empty() {
            let [visible, score] = expressions;
            wording.functions =
                attn_build::functions(visible, score, &inputs).map_err(Error::Invalid)?;
        }
        wording.check()?;
        Ok(wording)
    }

    fn word(&mut self, name: &str, word: &str) -> Result<()> {
        match name {
            "axes" => self.axes = Some(word.parse()?),
            "out_order" => self.out_order = Some(word.parse()?),
            "out_dtype" => self.out_dtype = Some(word.trim_start_matches("torch.").into()),
            "window" if word == "pair" => self.has_window = true,
            "splits" if word == "auto" => self.splits_automatically = true,
            "block_size" => self.block_side = Some(word.parse()?),
            "otherwise" => self.modes.otherwise.push(overrides(word)?),
            "mode_by_gpu" => self.modes.by_gpu = Key::parse_flag(word)?,
            "+lse" => self.gives_lse = true,
            "+max_logit" => self.gives_max_logit = true,
            "+d_bias" => self.gives_d_bias = true,
            "deterministic" => self.is_unordered = !Key::parse_flag(word)?,
            "for_backward" => self.is_training |= Key::parse_flag(word)?,
            "inputs" => {
                let (dtype, input) =
                    word.trim_start_matches("torch.").split_once(' ').unwrap_or_default();
                let element = Kind::input_type(dtype).ok_or_else(|| {
                    Error::Invalid(format!(
                        "the input {} is {dtype}, and must be bool, int32, float32, float16 or bfloat16; \
                         convert it with `to`",
                        quote(input)
                    ))
                })?;
                self.tensors.push((
                    format!("the input {}", quote(input)),
                    Slot::Input(input.into(), element),
                ));
            }
            _ => {
                let key = KEYS.iter().find(|key| key.name() == name);
                let key = *key.ok_or_else(|| misfit(name, &quote(word)))?;
                self.chosen.set(key, key.parse(word)?);
            }
        }
        Ok(())
    }

    fn value(&mut self, name: &str, kind: &str) -> Result<()> {
        match kind {
            "tensor" => self
                .tensors
                .push((name.into(), slot(name).ok_or_else(|| misfit(name, "a tensor"))?)),
            "real" => self.reals.push(row(REALS, name).ok_or_else(|| misfit(name, "a float"))?.1),
            _ => self.integers.push(row(INTEGERS, name).ok_or_else(|| misfit(name, "a number"))?),
        }
        Ok(())
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.tensors.iter().any(|(own, _)| own == name)
    }

    pub(crate) fn has_integer(&self, integer: Integer) -> bool {
        self.integers.iter().any(|&(_, own)| own == integer)
    }

    /// No option is accepted and ignored.
    fn check(&self) -> Result<()> {
        require!(
            self.block_side.is_some() == self.has_tensor("block_mask"),
            "`block_mask` and `block_size`, which is the side of its blocks, need each other"
        );
        require!(
            self.has_tensor("bias") || !self.gives_d_bias,
            "`bias_grad` asks for the gradient of the bias; give `bias`"
        );
        let (has_seed, has_state) =
            (self.has_integer(Integer::Seed), self.has_tensor("dropout_state"));
        require!(
            self.reals.contains(&Real::Dropout) || !(has_seed || has_state),
            "`{}` is for `dropout`, which is not given",
            if has_seed { "seed" } else { "dropout_state" }
        );
        require!(!(has_seed && has_state), "give `seed` or `dropout_state`, and not both");
        require!(has_seed || !self.has_integer(Integer::Offset), "`offset` needs `seed`");
        require!(
            !self.has_integer(Integer::SplitSize)
                || !(self.splits_automatically || self.has_integer(Integer::Splits)),
            "give `splits` or `split_size`, and not both"
        );
        let (is_packed, is_paged) =
            (self.has_tensor("cu_seqlens_q"), self.has_tensor("block_table"));
        require!(
            is_packed || !(is_paged || self.has_tensor("cu_seqlens_kv")),
            "packed keys and a paged cache take packed queries; give `cu_seqlens_q`"
        );
        require!(
            is_packed
                || !(self.has_integer(Integer::MaxQLen) || self.has_integer(Integer::MaxKvLen)),
            "`max_q_len` and `max_kv_len` go with `cu_seqlens_q`"
        );
        require!(
            !is_packed || (self.out_order.is_none() && (is_paged || self.axes.is_none())),
            "packed tensors are [tokens, heads, dim]; leave out `axes` and `out_order`"
        );
        require!(
            is_packed
                || self.has_tensor("kv_lens")
                || !(self.has_tensor("q_lens") || self.has_tensor("kv_starts")),
            "`q_lens` and `kv_starts` go with `kv_lens`"
        );
        Ok(())
    }
}

fn row<T: Copy>(table: &[(&'static str, T)], name: &str) -> Option<(&'static str, T)> {
    table.iter().copied().find(|(own, _)| *own == name)
}

fn arrays() -> impl Iterator<Item = Role> {
    Role::ALL.into_iter().filter(|&role| role.access() == Access::Read && role != Role::SortedTiles)
}

fn slot(name: &str) -> Option<Slot> {
    let roles = Vec::from_iter(arrays().filter(|role| role.name() == name));
    match name {
        "bias" => Some(Slot::Bias),
        "attn_mask" => Some(Slot::AttnMask),
        "block_mask" => Some(Slot::BlockMask),
        "k_rope" => Some(Slot::KRope),
        "sorted_tiles[0]" => Some(Slot::SortedTiles),
        _ => (!roles.is_empty()).then_some(Slot::Array(roles)),
    }
}

/// The error for an option that does not exist, or cannot be `given`.
fn misfit(name: &str, given: &str) -> Error {
    let known = (OTHERS.iter().copied().chain(KEYS.iter().map(|key| key.name())))
        .chain(arrays().map(Role::name))
        .chain(REALS.iter().map(|(name, _)| *name))
        .chain(INTEGERS.iter().map(|(name, _)| *name).filter(|name| !name.contains('[')));
    let known = attn_spec::text::distinct(known);
    let option = name.split('[').next().unwrap_or(name);
    Error::Invalid(match name {
        "causal" | "is_causal" => format!(
            "there is no option `{name}`; write mask=\"causal\", which aligns bottom-right as flash-attn does, or \
             mask=\"causal_top_left\" as in PyTorch"
        ),
        "bias_grad" => {
            "there is no option `bias_grad`; a bias gets its gradient if it has `requires_grad`"
                .into()
        }
        _ if known.contains(&option) => {
            format!("`{name}` cannot be {given}; `attn_kernels.Options` has its type")
        }
        _ => unknown("option", option, &known).to_string(),
    })
}

/// One entry of `otherwise`, from `key=value` pairs with spaces between them.
fn overrides(text: &str) -> Result<Settings> {
    let keys = list(Key::OVERRIDABLE);
    require!(!text.is_empty(), "an entry of `otherwise` overrides nothing; give one of {keys}");
    let pair = |pair: &str| -> Result<(Key, Value)> {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let key: Key = key.parse()?;
        require!(
            Key::OVERRIDABLE.contains(&key),
            "`otherwise` cannot change `{key}`; it takes {keys}"
        );
        Ok((key, key.parse(value)?))
    };
    text.split(' ').map(pair).collect()
}
