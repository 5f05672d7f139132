//! What a row of the table of scalars says, and the types that it can have.

use std::str::FromStr;

use crate::params;
use crate::text::quote;

/// How the keys of a sequence are split over thread blocks (flash-decoding), in a kernel with `split_kv`.
///
/// ```
/// # use attn_spec::inputs::Splits;
/// /// A server that promises the same tokens whatever else is in the batch fixes the size of a split.
/// fn splits(batch_invariant: bool) -> Splits {
///     if batch_invariant { Splits::Size(512) } else { Splits::Auto }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Splits {
    /// In as many parts as it takes to fill the device, as far as the workspace has room for them.
    Auto,
    /// In this many parts.
    Count(u32),
    /// In parts of this many keys, a multiple of 128. A sequence's results then have the same bits
    /// whatever else is in the batch. In a packed or paged batch, a sequence of `n` queries has parts `n` times as
    /// long. In a dense one, a sequence with more than 512 rows for each KV head is not split.
    Size(u32),
}

/// The keys that a query sees to the left and to the right of its diagonal. `None` is all of them.
pub type Window = [Option<usize>; 2];

/// The sides of a window as kernels take them. 2^30 hides nothing, and added to a position still fits 32 bits.
pub(super) fn sides(window: Option<Window>) -> [i32; 2] {
    window.unwrap_or_default().map(|keys| keys.unwrap_or(usize::MAX).min(1 << 30) as i32)
}

/// Which attention weights are dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The chance that a weight is dropped.
    pub probability: f32,
    /// Philox's key.
    pub seed: u64,
    /// Which of that key's masks to draw.
    pub offset: u64,
}

impl Dropout {
    pub(super) const fn example(seed: u64, offset: u64) -> Self {
        Self { probability: 0.2, seed, offset }
    }

    pub(super) fn place(self, params: &mut params::Params) {
        params.dropout = self.to_param();
        (params.dropout_seed, params.dropout_offset) = (self.seed, self.offset);
    }

    /// As the kernels take it. The chance is rounded to a multiple of 2^-16.
    pub fn to_param(self) -> params::Dropout {
        let dropped = (f64::from(self.probability) * 65_536.0).round().min(65_535.0);
        params::Dropout {
            key0: self.seed as u32,
            key1: ((self.seed ^ self.offset) >> 32) as u32,
            offset: self.offset as u32,
            threshold: (dropped as u32) << 16,
            gain: (65_536.0 / (65_536.0 - dropped)) as f32,
        }
    }
}

/// The entries that one scalar has in a file's metadata.
pub(super) struct Entries<'a> {
    pub(super) names: &'static [&'static str],
    pub(super) text_of: &'a dyn Fn(&'static str) -> Option<String>,
    /// Whether the kernel cannot run without the scalar.
    pub(super) is_needed: bool,
}

impl Entries<'_> {
    fn number<T: FromStr>(&self, index: usize) -> Result<Option<T>, String> {
        let Some(&name) = self.names.get(index) else { return Ok(None) };
        let kind = if "0.5".parse::<T>().is_ok() { "number" } else { "whole number from 0" };
        let parse = |text: String| {
            text.trim().parse().map_err(|_| format!("the {name} {} is not a {kind}", quote(&text)))
        };
        (self.text_of)(name).map(parse).transpose()
    }

    fn needed_number<T: FromStr>(&self, index: usize) -> Result<T, String> {
        self.number(index)?
            .ok_or_else(|| format!("the variant needs `{}` in the metadata", self.names[index]))
    }
}

/// A type that a scalar can have.
pub(super) trait Scalar: Sized {
    fn read(entries: &Entries) -> Result<Option<Self>, String>;
}

macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Scalar for $type {
            fn read(entries: &Entries) -> Result<Option<Self>, String> {
                if entries.is_needed { entries.needed_number(0).map(Some) } else { entries.number(0) }
            }
        }
    )+};
}
numbers!(f32, usize);

impl Scalar for Window {
    fn read(entries: &Entries) -> Result<Option<Self>, String> {
        Ok(Some([entries.number(0)?, entries.number(1)?]))
    }
}

impl Scalar for Dropout {
    fn read(entries: &Entries) -> Result<Option<Self>, String> {
        let (seed, offset) = (entries.needed_number(1)?, entries.number(2)?.unwrap_or(0));
        Ok(Some(Self { probability: entries.needed_number(0)?, seed, offset }))
    }
}

impl Scalar for Splits {
    fn read(entries: &Entries) -> Result<Option<Self>, String> {
        match (entries.number(0)?, entries.number(1)?) {
            (Some(_), Some(_)) => Err("give `splits` or `split_size`, and not both".into()),
            (count, size) => Ok(count.map(Self::Count).or(size.map(Self::Size))),
        }
    }
}

macro_rules! scalars {
    (@method) => { None::<Method> };
    (@method $method:ident) => { Some(Method::$method) };
    (
        |$params:ident, $value:ident|
        $(
            $(#[$doc:meta])*
            $field:ident: $type:ty, [$($name:literal),*], [$($method:ident)?], [$($example:expr),*], $place:expr;
        )+
    ) => {
        /// The values that a call may set beside its buffers. What is `None` was not given.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Options {
            /// The options that the call names, where several values were built.
            pub chosen: $crate::Settings,
            $($(#[$doc])* pub $field: Option<$type>,)+
        }

        impl Options {
            /// Each scalar's names in a file's metadata, with the method that gives it.
            pub const NAMES: &[(&[&str], Option<Method>)] = &[$((&[$($name),*], scalars!(@method $($method)?))),+];

            /// Names the value of an option.
            pub fn choose(&mut self, key: $crate::Key, value: Value) {
                self.chosen.set(key, value);
            }

            /// The methods that gave these.
            #[inline]
            pub fn methods(&self) -> Methods {
                Methods::NONE$($(.with_if(Method::$method, self.$field.is_some()))?)+
            }

            /// Reads those that a kernel with `config` takes. `text_of` gives an entry of a file's metadata.
            pub fn read(
                config: &$crate::Config,
                text_of: impl Fn(&'static str) -> Option<String>,
            ) -> Result<Self, String> {
                let mut options = Self::default();
                $(
                    let method = scalars!(@method $($method)?);
                    if method.is_none_or(|method| method.is_taken_by(config)) {
                        let is_needed = method.is_some_and(|method| method.is_needed_by(config));
                        let entries = scalar::Entries { names: &[$($name),*], text_of: &text_of, is_needed };
                        options.$field = scalar::Scalar::read(&entries)?;
                    }
                )+
                Ok(options)
            }

            /// An example of each that `methods` give. Each `round` takes the next.
            pub fn example(methods: Methods, round: usize) -> Self {
                Self {
                    chosen: Default::default(),
                    $($field: {
                        let examples: &[$type] = &[$($example),*];
                        let is_given = scalars!(@method $($method)?).is_none_or(|method| methods.contains(method));
                        examples.iter().copied().cycle().nth(round).filter(|_| is_given)
                    },)+
                }
            }

            /// Tells a kernel these values.
            #[inline]
            pub fn place(&self, $params: &mut $crate::params::Params) {
                $(
                    #[allow(unused_variables, reason = "some have no place of their own")]
                    let $value = self.$field;
                    let () = $place;
                )+
            }
        }
    };
}
pub(super) use scalars;
