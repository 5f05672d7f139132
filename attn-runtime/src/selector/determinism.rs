//! Which value of `deterministic` a call gets.
//!
//! `false` only permits any order of sums, so a deterministic kernel serves every call. The forward pass of either
//! kind is deterministic, and prefers the kernel of its backward pass, whose tiles it may have to sort.

use attn_spec::inputs::{Method, Wanted};
use attn_spec::{Config, Key, Value};

use super::{Scope, Selector};

impl Selector {
    /// Replaces what the call says of `deterministic` by what its kernel must have.
    #[inline]
    pub(super) fn settle_determinism(&self, wanted: &mut Wanted) {
        let said = wanted.settings.take(Key::Deterministic);
        if self.has_nondeterministic
            && let Some(value) = self.determinism(said, wanted)
        {
            wanted.settings.set(Key::Deterministic, Value::Flag(value));
        }
    }

    /// None if either value will do.
    fn determinism(&self, said: Option<Value>, wanted: &Wanted) -> Option<bool> {
        let asked = match (said, &self.scope) {
            (Some(value), _) => Some(value == Value::Flag(true)),
            (None, Scope::Selected(config)) => Some(config.deterministic),
            (None, Scope::Catalogue { .. }) => Some(true),
            // Whoever names a variant accepts what it lists.
            (None, Scope::Annotation | Scope::Variant(_)) => None,
        };
        let with = |value| move |one: &Config| one.deterministic == value && wanted.accepts(one);
        match asked {
            Some(false) => self.dispatch.choices_among(with(false)).next().map(|_| false),
            Some(true) if wanted.given.contains(Method::Backward) => Some(true),
            _ => self.dispatch.configs().any(with(true)).then_some(true),
        }
    }
}
