//! A kernel that a program asks for at run time.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};

use crate::spelling::{Advice, Place};
use crate::{Config, Dtype, Effect, HeadDim, Key, ParseError, Settings};

/// A model's attention as values, such as a server reads from the model's config at start-up.
///
/// It has the keys of a variant in `variants.yaml`, with the same defaults, and a method for each. As there, FP8
/// queries need an `out_dtype`. `split_kv`, `max_logit`, `backward` and `bias_grad` are open until they are set: a
/// kernel with them serves, and so does one without. So is `deterministic`, unless `backward` is true.
///
/// ```
/// # use attn_spec::{AttentionConfig, Dtype, Layout, Mask};
/// let typed = AttentionConfig::new(Dtype::Bf16, 128).mask(Mask::Causal).layout(Layout::Paged);
/// let read = AttentionConfig::new("bfloat16".parse()?, 128).set("mask", "causal")?.set("layout", "paged")?;
/// assert_eq!(typed, read);
/// assert_eq!(read.to_string(), "dtype=bf16 head_dim=128 mask=causal layout=paged");
/// # Ok::<(), attn_spec::ParseError>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AttentionConfig {
    /// It always has the required keys.
    pub(crate) settings: Settings,
}

impl AttentionConfig {
    /// Plain attention on queries of `dtype`. Every other option is at its default.
    pub fn new(dtype: Dtype, head_dim: impl Into<HeadDim>) -> Self {
        Self { settings: Config::new(dtype, head_dim.into()).essentials() }
    }

    /// Sets an option from text, in any spelling that `variants.yaml` accepts.
    ///
    /// # Errors
    ///
    /// If there is no such key, or no such value of it.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self, ParseError> {
        let advice =
            || Advice::new(Place::Variant, [(key, vec![value])]).unknown_key(key, Key::NAMES);
        let key = Key::named(key).ok_or_else(advice)?;
        let value = key.parse(value).map_err(|why| ParseError(format!("`{key}`: {why}")))?;
        self.settings.set(key, value);
        Ok(self)
    }
}

#[doc(hidden)]
impl AttentionConfig {
    /// With a default for every option that was left out.
    pub fn to_config(self) -> Config {
        self.settings.complete().expect("`new` gave it the required keys")
    }

    /// A key that has no default with this dtype, and was left out.
    pub fn missing_key(&self) -> Option<Key> {
        let dtype = self.to_config().dtype;
        Key::ALL
            .iter()
            .copied()
            .find(|&key| key.is_required_with(dtype) && self.settings.get(key).is_none())
    }

    /// What a kernel's config must have to serve it.
    pub fn demands(&self) -> Settings {
        let config = self.to_config();
        let is_open = |key: Key| match key.effect() {
            Effect::Tensors | Effect::Result => false,
            Effect::Extra if key == Key::Deterministic && config.backward => false,
            Effect::Extra => self.settings.get(key).is_none(),
            Effect::Speed => config.essentials().get(key).is_none(),
        };
        Settings::from(&config).iter().filter(|&(key, _)| !is_open(key)).collect()
    }
}

/// Two are equal if the same kernels serve them.
impl PartialEq for AttentionConfig {
    fn eq(&self, other: &Self) -> bool {
        self.demands() == other.demands()
    }
}

impl Eq for AttentionConfig {}

impl Hash for AttentionConfig {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to_config().hash(state);
    }
}

impl Display for AttentionConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_config().fmt(f)
    }
}
