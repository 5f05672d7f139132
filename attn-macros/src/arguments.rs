//! The arguments of the attribute: `variant = "name"`, and `key = value` for any option.

use attn_spec::text::unknown;
use attn_spec::{Key, Value};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Error, LitStr, Result, Token};

/// One option that the annotation fixes.
pub(crate) struct Pin {
    pub(crate) key: Key,
    pub(crate) value: Value,
    /// The value as written, for errors to point at.
    pub(crate) tokens: TokenStream,
}

pub(crate) struct Arguments {
    /// The variant's name, and how it was written.
    pub(crate) variant: Option<(String, TokenStream)>,
    pub(crate) pins: Vec<Pin>,
}

impl Arguments {
    /// Reports every wrong argument, each on its own tokens.
    pub(crate) fn parse(tokens: TokenStream) -> Result<Self> {
        let mut arguments = Self { variant: None, pins: Vec::new() };
        let errors = (pairs.parse2(tokens)?.into_iter())
            .filter_map(|(name, value)| arguments.add(&name, value).err());
        let all = errors.reduce(|mut all, error| {
            all.combine(error);
            all
        });
        all.map_or(Ok(arguments), Err)
    }

    fn add(&mut self, name: &Ident, tokens: TokenStream) -> Result<()> {
        // `192/128` and `fp32+fp16` are several tokens, and any value may be quoted.
        let text = syn::parse2::<LitStr>(tokens.clone())
            .map_or_else(|_| tokens.to_string(), |text| text.value());
        let repeated = || Err(Error::new(name.span(), format!("`{name}` is given twice")));
        if name == "variant" {
            return self.variant.replace((text, tokens)).map_or(Ok(()), |_| repeated());
        }
        let key: Key = name.to_string().parse().map_err(|_| {
            Error::new(
                name.span(),
                unknown("key", &name.to_string(), &[&["variant"], Key::NAMES].concat()),
            )
        })?;
        if self.pins.iter().any(|pin| pin.key == key) {
            return repeated();
        }
        let value = key.parse(&text).map_err(|error| Error::new_spanned(&tokens, error))?;
        self.pins.push(Pin { key, value, tokens });
        Ok(())
    }
}

fn pairs(input: ParseStream) -> Result<Vec<(Ident, TokenStream)>> {
    let mut pairs = Vec::new();
    while !input.is_empty() {
        let name = Ident::parse_any(input)
            .map_err(|error| Error::new(error.span(), "expected `key = value`"))?;
        let needs_value =
            |_| Error::new(name.span(), format!("`{name}` needs a value: `{name} = ...`"));
        input.parse::<Token![=]>().map_err(needs_value)?;
        let mut value = TokenStream::from(input.parse::<TokenTree>().map_err(needs_value)?);
        while !input.is_empty() && input.parse::<Option<Token![,]>>()?.is_none() {
            value.extend([input.parse::<TokenTree>()?]);
        }
        pairs.push((name, value));
    }
    Ok(pairs)
}
