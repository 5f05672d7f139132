//! What a row of the table of methods says, and what follows from it.

use super::Method;
use crate::{Config, Key, Value};

/// How a method goes with its option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// A kernel with this value needs the method, and no other takes it.
    Needed(Value),
    /// A kernel with any other value needs the method, which also names the value.
    NeededUnless(Value),
    /// A kernel with this value takes the method, and does without it.
    Optional(Value),
    /// It names the option's value. A call needs it where several were built.
    Choice,
    /// It names the option's value. A call needs it where this one was built beside others.
    ChoiceFor(Value),
    /// It names the option's value where several were built. No call needs it.
    Preference,
}

macro_rules! declare_methods {
    ($($key:ident { $($method:ident $name:literal = $use:expr,)+ })+) => {
        /// A method of a call that only some kernels take.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method {
            $($(#[doc = concat!("`", $name, "`")] $method,)+)+
        }

        impl Method {
            /// Every method, with those of one option together.
            pub const ALL: &[Self] = &[$($(Self::$method,)+)+];

            /// Its name on a call.
            pub const fn name(self) -> &'static str {
                [$($($name,)+)+][self as usize]
            }

            /// The name of its type in `signature::option`.
            pub const fn marker(self) -> &'static str {
                [$($(stringify!($method),)+)+][self as usize]
            }

            /// The option that decides which kernels take it.
            #[inline]
            pub const fn key(self) -> $crate::Key {
                match self {
                    $($(Self::$method)|+ => $crate::Key::$key,)+
                }
            }

            /// How it goes with that option.
            #[inline]
            pub const fn usage(self) -> Use {
                match self {
                    $($(Self::$method => $use,)+)+
                }
            }
        }

        impl Methods {
            /// Those that name their option's value, and so choose what a kernel computes.
            pub(super) const CHOICES: Self =
                Self::NONE$($(.with_if(Method::$method, Method::$method.is_choice()))+)+;

            /// The methods that are among these though `chosen` has a value that does not take them, or are not
            /// though it has the value that needs them.
            #[inline]
            pub fn at_odds_with(self, chosen: &$crate::Settings) -> Self {
                Self::NONE$($(.with_if(Method::$method, match ($use, chosen.get($crate::Key::$key)) {
                    (Use::Needed(value), Some(chosen)) => (chosen == value) != self.contains(Method::$method),
                    _ => false,
                }))+)+
            }

            /// Those without which a call cannot run on a kernel with `config`.
            #[inline]
            pub fn needed_by(config: &$crate::Config) -> Self {
                Self::NONE$($(.with_if(Method::$method, Method::$method.is_needed_by(config)))+)+
            }
        }
    };
}
pub(super) use declare_methods;

impl Method {
    /// The value that a kernel must have to take it, unless the method names one.
    #[inline]
    pub const fn value(self) -> Option<Value> {
        match self.usage() {
            Use::Needed(value) | Use::Optional(value) => Some(value),
            Use::NeededUnless(_) | Use::Choice | Use::ChoiceFor(_) | Use::Preference => None,
        }
    }

    pub(super) const fn is_choice(self) -> bool {
        matches!(self.usage(), Use::NeededUnless(_) | Use::Choice | Use::ChoiceFor(_))
    }

    /// Whether a kernel with `config` has a use for what it gives. A choice gives nothing.
    #[inline]
    pub fn is_taken_by(self, config: &Config) -> bool {
        self.value() == Some(config.get(self.key())) || self.is_needed_by(config)
    }

    /// Whether a call cannot run without it on a kernel with `config`.
    #[inline]
    pub fn is_needed_by(self, config: &Config) -> bool {
        match self.usage() {
            Use::Needed(value) => config.get(self.key()) == value,
            Use::NeededUnless(value) => config.get(self.key()) != value,
            _ => false,
        }
    }

    /// Whether a call on an annotation with these kernels may use it.
    pub fn is_taken_among(self, configs: &[Config]) -> bool {
        match self.usage() {
            Use::Choice | Use::ChoiceFor(_) | Use::Preference => varies(self.key(), configs),
            _ => configs.iter().any(|config| self.is_taken_by(config)),
        }
    }

    /// For each option that has methods, the one without which a call on an annotation with these kernels would
    /// mean none of them, or several.
    pub fn needed_among(configs: &[Config]) -> impl Iterator<Item = Option<Self>> {
        Self::ALL.chunk_by(|a, b| a.key() == b.key()).map(|group| {
            let needs_one = |config| group.iter().any(|method| method.is_needed_by(config));
            let is_unavoidable = configs.iter().all(needs_one);
            group.iter().copied().find(|method| {
                let is_built = |value| configs.iter().any(|one| one.get(method.key()) == value);
                match method.usage() {
                    Use::Needed(value) => is_unavoidable && is_built(value),
                    Use::NeededUnless(_) => is_unavoidable,
                    Use::Optional(_) | Use::Preference => false,
                    Use::Choice => varies(method.key(), configs),
                    Use::ChoiceFor(value) => varies(method.key(), configs) && is_built(value),
                }
            })
        })
    }
}

fn varies(key: Key, configs: &[Config]) -> bool {
    configs.iter().any(|config| config.get(key) != configs[0].get(key))
}

/// A set of [`Method`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Methods(u64);

const _: () = assert!(Method::ALL.len() <= u64::BITS as usize);

impl Methods {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// Those that a kernel with `config` has a use for.
    pub fn taken_by(config: &Config) -> Self {
        Method::ALL.iter().fold(Self::NONE, |set, &one| set.with_if(one, one.is_taken_by(config)))
    }

    /// This set, with `method` too if `is_in`.
    #[inline]
    #[must_use]
    pub const fn with_if(self, method: Method, is_in: bool) -> Self {
        Self(self.0 | (is_in as u64) << method as u32)
    }

    /// Whether `method` is in it.
    #[inline]
    pub const fn contains(self, method: Method) -> bool {
        self.0 >> method as u32 & 1 == 1
    }

    /// Whether all of `other` is in it.
    #[inline]
    pub const fn includes(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    /// Its members, in the order of the table.
    #[inline]
    pub fn iter(mut self) -> impl Iterator<Item = Method> {
        std::iter::from_fn(move || {
            let method = Method::ALL.get(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(*method)
        })
    }
}
