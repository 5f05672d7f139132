//! The options of a kernel, which are the keys of a variant. Each is declared once, in the table below.
//!
//! The YAML reader, the annotation, guards, manifests, kernel names, the C++ `Config` and the test of pairs all
//! walk this table. A new option is refused by every family until one offers it.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::axes::{Accum, BlockSide, Dtype, Family, HeadDim, Layout, Mask, Quant, Softmax};
use crate::function::Functions;
use crate::spelling::Spelling::{self, Alias, Caveat, Example, PartOf, Renamed, Same, Switch};
use crate::text::{ParseError, did_you_mean, normalise, quote, serde_as_text, unknown};
use crate::value::OptionType;
use crate::{AttentionConfig, Settings, Value};

/// What an option changes, which decides how a call is matched with a kernel.
///
/// ```
/// use attn_spec::{Effect, Key};
///
/// assert_eq!([Key::Mask, Key::Family].map(Key::effect), [Effect::Result, Effect::Speed]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The dtype or the shape of a tensor. The call's tensors settle it.
    Tensors,
    /// The result. A kernel serves only the calls that ask for its value.
    Result,
    /// What else a call may ask for. A kernel that has it also serves the calls that do not use it.
    Extra,
    /// Speed alone, so a call takes any value.
    Speed,
}

/// Declares [`Key`], [`Config`] and the setters of [`AttentionConfig`] from one table.
///
/// A row has the key, its field and type, its case of [`Value`], its default, its parser, its [`Effect`], its
/// name in C++ and any further [`Spelling`]s. An option without a default is required, and other defaults may name it.
macro_rules! options {
    (@default $field:ident) => { $field };
    (@default $field:ident $default:expr) => { $default };
    (@is_required) => { true };
    (@is_required $default:expr) => { false };
    (@setter $(#[$doc:meta])* $key:ident $field:ident $type:ty, $kind:ident) => {};
    (@setter $(#[$doc:meta])* $key:ident $field:ident $type:ty, $kind:ident $default:expr) => {
        $(#[$doc])*
        pub fn $field(mut self, $field: $type) -> Self {
            self.settings.set(Key::$key, Value::$kind($field));
            self
        }
    };
    (
        required: $dtype:ident, $head_dim:ident;
        $(
            $(#[$doc:meta])*
            $key:ident $field:ident: $type:ty as $kind:ident $(= $default:expr)?, $parse:expr, $effect:ident, $cpp:literal
            $(, [$($spelling:expr),+ $(,)?])?;
        )+
    ) => {
        /// One option of a kernel, and so one key of a variant.
        ///
        /// ```
        /// use attn_spec::{Key, Mask, Value};
        ///
        /// let key: Key = "mask".parse()?;
        /// assert_eq!(key.parse("causal")?, Value::Mask(Mask::Causal));
        /// # Ok::<(), attn_spec::ParseError>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Key {
            $($(#[$doc])* $key,)+
        }

        impl Key {
            /// Every key, in the order that messages use.
            pub const ALL: &[Self] = &[$(Self::$key),+];
            /// The names of [`Self::ALL`].
            pub const NAMES: &[&str] = &[$(stringify!($field)),+];

            /// Reads a value that a kernel can have for it.
            fn parse_plain(self, text: &str) -> Result<Value, ParseError> {
                match self {
                    $(Self::$key => $parse(text).map(Value::$kind),)+
                }
            }

            /// The value that `text` means in other libraries.
            fn meant_by(self, text: &str) -> Option<Value> {
                match self {
                    $(Self::$key => <$type>::meant_by(text).map(Value::$kind),)+
                }
            }

            /// Every value that a kernel can have for it. Head dims are too many to list, and give none.
            pub fn values(self) -> Vec<Value> {
                let of_its_type: Vec<Value> = match self {
                    $(Self::$key => <$type>::VALUES.iter().copied().map(Value::$kind).collect(),)+
                };
                of_its_type.into_iter().filter(|value| self.parse(&value.to_string()).is_ok()).collect()
            }

            /// Whether it has no default.
            pub const fn is_required(self) -> bool {
                [$(options!(@is_required $($default)?)),+][self as usize]
            }

            pub(crate) const fn spellings(self) -> &'static [Spelling] {
                const ALL: &[&[Spelling]] = &[$(&[$($($spelling),+)?]),+];
                ALL[self as usize]
            }

            /// What the option changes.
            pub const fn effect(self) -> Effect {
                [$(Effect::$effect),+][self as usize]
            }

            /// The member of a kernel's C++ `Config` that holds it. A head dim has two: `kQk` and `kV` before this.
            pub const fn cpp_name(self) -> &'static str {
                [$($cpp),+][self as usize]
            }
        }

        /// A value for every option: one kernel, before an architecture is chosen.
        ///
        /// ```
        /// use attn_spec::{Config, Dtype, Mask};
        ///
        /// let config = Config { mask: Mask::Causal, ..Config::new(Dtype::Bf16, 128.into()) };
        /// assert_eq!(config.to_string(), "dtype=bf16 head_dim=128 mask=causal");
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "StoredConfig")]
        pub struct Config {
            $($(#[$doc])* pub $field: $type,)+
            /// The expressions behind `visible`, `score` and `inputs`. They are no option, since a variant has just
            /// one set of them and the rules need to know only which it has.
            #[serde(skip_serializing_if = "Functions::is_none")]
            pub functions: Functions,
        }

        /// A config in a manifest. Options that came later than the manifest take their defaults.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct StoredConfig {
            $($field: Option<$type>,)+
            #[serde(default)]
            functions: Functions,
        }

        impl TryFrom<StoredConfig> for Config {
            type Error = &'static str;

            fn try_from(stored: StoredConfig) -> Result<Self, Self::Error> {
                let given = [$(stored.$field.map(|value| (Key::$key, Value::$kind(value)))),+];
                Settings::from_iter(given.into_iter().flatten())
                    .complete()
                    .map(|config| Self { functions: stored.functions, ..config })
                    .ok_or("a kernel lacks its `dtype` or its `head_dim`")
            }
        }

        impl Config {
            /// The config with every option at its default.
            pub const fn new($dtype: Dtype, $head_dim: HeadDim) -> Self {
                Self { $($field: options!(@default $field $($default)?),)+ functions: Functions::NONE }
            }

            /// The value of `key`.
            #[inline]
            pub fn get(&self, key: Key) -> Value {
                match key {
                    $(Key::$key => Value::$kind(self.$field),)+
                }
            }

            /// This config with every value that `settings` gives.
            pub fn with(mut self, settings: &Settings) -> Self {
                // `dtype` is the first row, so `same` finds it already set.
                $(if let Some(Value::$kind(value)) = settings.as_written(Key::$key).map(|v| self.resolve(v)) {
                    self.$field = value;
                })+
                self
            }
        }

        impl Settings {
            /// Whether `config` has all of these values. Every launch asks this of many configs, so it is unrolled.
            #[inline]
            pub fn matches(&self, config: &Config) -> bool {
                $((match self.as_written(Key::$key) {
                    None => true,
                    Some(Value::$kind(value)) => config.$field == value,
                    Some(other) => config.has(Key::$key, other),
                }))&&+
            }
        }

        impl AttentionConfig {
            $(options!(@setter $(#[$doc])* $key $field $type, $kind $($default)?);)+
        }
    };
}

options! {
    required: dtype, head_dim;

    /// The dtype of Q.
    Dtype dtype: Dtype as Dtype, str::parse, Tensors, "Element", [
        Example("bf16"),
        Renamed(&["torch_dtype", "q_dtype", "q_data_type", "data_type", "precision"]),
    ];
    /// The dtype of the output, which by default is that of Q.
    OutDtype out_dtype: Dtype as Dtype = dtype, parse_out_dtype, Tensors, "OutElement", [
        Example("bf16"),
        Renamed(&["output_dtype", "o_dtype", "o_data_type"]),
    ];
    /// The dtype of K and V, or of the KV cache, which by default is that of Q.
    KvDtype kv_dtype: Dtype as Dtype = dtype, parse_kv_dtype, Tensors, "KvElement", [
        Same(&["auto"]),
        Renamed(&["kv_cache_dtype", "cache_dtype", "kv_data_type"]),
    ];
    /// The head dim of Q and K, and that of V.
    HeadDim head_dim: HeadDim as HeadDim, str::parse, Tensors, "Dim", [
        Example("128"),
        Renamed(&["head_size", "d_head", "dim_head", "hdim"]),
        PartOf("192/128", &["qk_head_dim", "v_head_dim", "head_dim_qk", "head_dim_v", "head_dim_vo"]),
    ];
    /// How 16-bit inputs are quantised on the fly, as in SageAttention.
    Quant quant: Quant as Quant = Quant::None, str::parse, Result, "kQuant", [
        Renamed(&["quantization", "quantisation"]),
    ];
    /// The precision in which P V is accumulated.
    Accum accum: Accum as Accum = Accum::Fp32, str::parse, Result, "kAccum", [
        Alias("pv_accum_dtype"),
        Renamed(&["accum_dtype", "acc_dtype"]),
    ];
    /// Which keys a query sees: all of them, a causal prefix or a sliding window.
    Mask mask: Mask as Mask = Mask::None, str::parse, Result, "kMask", [
        Renamed(&["mask_type", "attn_mask_type"]),
        Switch("causal", &["causal", "is_causal"]),
        Caveat("is_causal", "that aligns bottom-right, and PyTorch's top-left alignment is `causal_top_left`"),
        Switch("window", &["window", "sliding_window", "window_size", "window_left", "local"]),
    ];
    /// How sequences lie in memory: dense, padded, packed (varlen) or in a paged KV cache.
    Layout layout: Layout as Layout = Layout::Dense, str::parse, Result, "kLayout", [
        Renamed(&["tensor_layout", "qkv_format", "kv_layout"]),
        Switch("varlen", &["varlen", "ragged", "packed", "cu_seqlens"]),
        Switch("paged", &["paged", "paged_kv", "page_size", "block_size", "block_table", "page_table"]),
        Switch("padded", &["padded", "padding", "padding_mask", "key_padding_mask"]),
    ];
    /// Whether the softmax has attention sinks, fixed or learnable.
    Softmax softmax: Softmax as Softmax = Softmax::Vanilla, str::parse, Result, "kSoftmax", [
        Renamed(&["softmax_type"]),
        Switch("learnable", &["sinks", "sink", "attention_sinks", "learnable_sink", "s_aux"]),
    ];
    /// Whether scores are soft-capped with a scaled tanh, as in Gemma 2.
    Softcap softcap: bool as Flag = false, parse_flag_of_number, Result, "kSoftcap", [
        Switch("true", &["logits_soft_cap", "logit_cap", "attn_logit_softcapping"]),
    ];
    /// Whether scores fall linearly with distance (ALiBi).
    Alibi alibi: bool as Flag = false, parse_flag_of_number, Result, "kAlibi", [
        Switch("true", &["alibi_slopes", "use_alibi"]),
    ];
    /// Whether a bias tensor is added to the scores.
    Bias bias: bool as Flag = false, parse_flag, Result, "kBias", [
        Switch("true", &["attn_bias"]),
    ];
    /// Whether a boolean tensor says which keys each query sees.
    BoolMask bool_mask: bool as Flag = false, parse_flag, Result, "kBoolMask", [
        Switch("true", &["attn_mask", "attention_mask", "custom_mask"]),
    ];
    /// Whether a boolean tensor says which blocks of scores are seen (block sparsity), and their side.
    BlockMask block_mask: BlockSide as BlockSide = BlockSide::None, str::parse, Result, "kBlockSide", [
        Switch("128", &["block_sparse", "block_sparsity", "sparse"]),
    ];
    /// Whether a function of the user's says which keys each query sees (FlexAttention's `mask_mod`).
    Visible visible: bool as Flag = false, parse_flag, Result, "kVisible", [
        Renamed(&["mask_mod", "mask_fn", "mask_function"]),
    ];
    /// Whether a function of the user's changes each score (FlexAttention's `score_mod`).
    Score score: bool as Flag = false, parse_flag, Result, "kScore", [
        Renamed(&["score_mod", "score_fn", "score_function"]),
    ];
    /// Whether those two functions read arrays that each call gives.
    Inputs inputs: bool as Flag = false, parse_flag, Result, "kInputs", [
        Renamed(&["aux_tensors", "buffers"]),
    ];
    /// Whether attention weights are dropped at random.
    Dropout dropout: bool as Flag = false, parse_flag_of_number, Result, "kDropout", [
        Switch("true", &["dropout_p", "p_dropout", "attention_dropout"]),
    ];
    /// Whether a call can ask for each head's largest score.
    MaxLogit max_logit: bool as Flag = false, parse_flag, Extra, "kMaxLogit", [
        Switch("true", &["return_max_logit"]),
    ];
    /// Whether the keys can be split over several thread blocks (flash-decoding).
    SplitKv split_kv: bool as Flag = false, parse_flag_of_number, Extra, "kSplitKv", [
        Switch("true", &["num_splits", "split_k", "flash_decoding"]),
    ];
    /// Whether the backward pass is built too.
    Backward backward: bool as Flag = false, parse_flag, Extra, "kBackward", [
        Switch("true", &["training", "is_training", "requires_grad", "bwd"]),
    ];
    /// Whether the backward pass can also give the gradient of the bias.
    BiasGrad bias_grad: bool as Flag = false, parse_flag, Extra, "kBiasGrad", [
        Switch("true", &["dbias", "d_bias", "return_dbias", "bias_requires_grad"]),
    ];
    /// Whether gradients have the same bits in every run. Without that, dQ is summed by atomics, which is faster.
    Deterministic deterministic: bool as Flag = true, parse_flag, Extra, "kDeterministic", [
        Renamed(&["use_deterministic_algorithm", "is_deterministic"]),
        Switch("false", &["nondeterministic", "non_deterministic", "allow_nondeterministic"]),
    ];
    /// The instructions that the kernel is built around.
    Family family: Family as Family = Family::Auto, str::parse, Speed, "kFamily";
}

fn parse_flag(text: &str) -> Result<bool, ParseError> {
    match normalise(text).as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(unknown("value", text, &["true", "false"])),
    }
}

/// For an option that other libraries switch on by giving its number, such as the cap.
fn parse_flag_of_number(text: &str) -> Result<bool, ParseError> {
    parse_flag(text).map_err(|error| match text.trim().parse::<f64>() {
        Ok(number) => ParseError(format!(
            "the number {} is given at run time, with each call; write `{}`",
            quote(text),
            number != 0.0
        )),
        Err(_) => error,
    })
}

fn parse_out_dtype(text: &str) -> Result<Dtype, ParseError> {
    match text.parse().map_err(|_| Dtype::unknown(text, &["f16", "bf16", "f32", "e4m3"]))? {
        Dtype::Mxfp8 => Err(ParseError("mxfp8 is for inputs; write f16, bf16 or e4m3".into())),
        dtype => Ok(dtype),
    }
}

fn parse_kv_dtype(text: &str) -> Result<Dtype, ParseError> {
    text.parse().map_err(|_| Dtype::unknown(text, &[&["same"], Dtype::NAMES].concat()))
}

impl Key {
    /// The keys that `otherwise` may override: none of them changes the type of a call. Packed plans store their
    /// values in this order.
    pub const OVERRIDABLE: &[Self] = &[Self::Quant, Self::Accum, Self::Family, Self::SplitKv];

    /// The keys for which `variants.yaml` has [`Functions`], and a config only whether it has them.
    pub const OF_FUNCTIONS: &[Self] = &[Self::Visible, Self::Score, Self::Inputs];

    /// The key's name in `variants.yaml`.
    pub const fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Whether it has no default for queries of `dtype`. FP8 queries are seldom meant to give an FP8 output.
    pub fn is_required_with(self, dtype: Dtype) -> bool {
        self.is_required() || (self == Self::OutDtype && dtype.bytes() == 1)
    }

    /// The key that has this name or alias, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let name = normalise(name);
        let is_alias = |spelling: &Spelling| matches!(spelling, Alias(alias) if *alias == name);
        Self::ALL
            .iter()
            .copied()
            .find(|key| key.name() == name || key.spellings().iter().any(is_alias))
    }

    /// Reads a value of this key, in any spelling. It may be [`Value::Same`].
    pub fn parse(self, text: &str) -> Result<Value, ParseError> {
        match self.word_for_same(text).as_deref() {
            Some("same") => Ok(Value::Same),
            Some(_) => Err(did_you_mean("dtype", text, "same")),
            None => self.parse_plain(text),
        }
    }

    /// The value that `text` means, in attn or in another library.
    pub(crate) fn guess(self, text: &str) -> Option<Value> {
        if self.word_for_same(text).is_some() {
            return Some(Value::Same);
        }
        let meant = self.meant_by(text).map(|value| value.to_string());
        self.parse_plain(meant.as_deref().unwrap_or(text)).ok()
    }

    /// `text` in its normal form, if this key takes `same` and `text` is that or another library's word for it.
    fn word_for_same(self, text: &str) -> Option<String> {
        self.spellings().iter().find_map(|spelling| match spelling {
            Same(others) => Some(normalise(text))
                .filter(|word| word == "same" || others.contains(&word.as_str())),
            _ => None,
        })
    }

    /// A value to show where the key is missing.
    pub fn example(self) -> &'static str {
        let example =
            |spelling: &Spelling| if let Example(text) = spelling { Some(*text) } else { None };
        self.spellings().iter().find_map(example).unwrap_or("...")
    }

    /// Reads `true` or `false`, as the flags do.
    pub fn parse_flag(text: &str) -> Result<bool, ParseError> {
        parse_flag(text)
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Key {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::named(text).ok_or_else(|| unknown("key", text, Self::NAMES))
    }
}

serde_as_text!(Key);
