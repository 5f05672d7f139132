//! The trait impls that type the calls of an annotation: which dtypes and options they take, and
//! which options they need.

use attn_spec::text::distinct;
use attn_spec::{Config, Dtype, Key, Layout, Mask, Softmax, Table};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::Ident;

use crate::select::is_built;

/// The configs of an annotation. Refused ones count, so that asking for one gets its refusal.
struct Configs(Vec<Config>);

impl Configs {
    fn any(&self, test: impl Fn(&Config) -> bool) -> bool {
        self.0.iter().any(test)
    }

    fn all(&self, test: impl Fn(&Config) -> bool) -> bool {
        self.0.iter().all(test)
    }

    fn vary(&self, key: Key) -> bool {
        self.any(|config| config.get(key) != self.0[0].get(key))
    }

    /// The options that some kernel takes.
    fn taken(&self) -> impl Iterator<Item = &'static str> {
        [
            ("Mask", self.vary(Key::Mask)),
            ("Window", self.any(|c| c.mask == Mask::Window)),
            ("Varlen", self.any(|c| c.layout == Layout::Varlen)),
            ("Paged", self.any(|c| c.layout == Layout::Paged)),
            ("Softmax", self.vary(Key::Softmax)),
            ("Sinks", self.any(|c| c.softmax == Softmax::Learnable)),
            ("Softcap", self.any(|c| c.softcap)),
            ("Alibi", self.any(|c| c.alibi)),
            ("Bias", self.any(|c| c.bias)),
            ("Dropout", self.any(|c| c.dropout)),
            ("Quant", self.vary(Key::Quant)),
            ("Accum", self.vary(Key::Accum)),
            ("QScale", self.any(|c| c.dtype == Dtype::E4m3)),
            ("KvScales", self.any(|c| c.kv_dtype == Dtype::E4m3)),
            ("BlockScales", self.any(|c| c.dtype == Dtype::Mxfp8)),
            ("OutScale", self.any(|c| c.out_dtype == Dtype::E4m3)),
            ("MaxLogit", self.any(|c| c.max_logit)),
            ("Splits", self.any(|c| c.split_kv)),
            ("Backward", self.any(|c| c.backward)),
        ]
        .into_iter()
        .filter_map(|(option, is_taken)| is_taken.then_some(option))
    }

    /// For each place of `Needs`, the option without which a call could mean no kernel, or several.
    fn needed(&self) -> [Option<&'static str>; 11] {
        let first = |choices: &[(&'static str, bool)]| {
            choices.iter().find_map(|&(option, is_needed)| is_needed.then_some(option))
        };
        let is_packed = self.all(|c| c.layout != Layout::Dense);
        let has_fp8_keys = self.all(|c| c.kv_dtype.bytes() == 1);
        [
            first(&[
                ("Window", self.all(|c| c.mask == Mask::Window)),
                ("Mask", self.vary(Key::Mask)),
            ]),
            first(&[("Paged", self.all(|c| c.layout == Layout::Paged)), ("Varlen", is_packed)]),
            first(&[
                ("Sinks", self.all(|c| c.softmax == Softmax::Learnable)),
                (
                    "Softmax",
                    self.vary(Key::Softmax) && self.any(|c| c.softmax == Softmax::OffByOne),
                ),
            ]),
            first(&[("Softcap", self.all(|c| c.softcap))]),
            first(&[("Alibi", self.all(|c| c.alibi))]),
            first(&[("Bias", self.all(|c| c.bias))]),
            first(&[("Dropout", self.all(|c| c.dropout))]),
            first(&[("Quant", self.vary(Key::Quant))]),
            first(&[("Accum", self.vary(Key::Accum))]),
            first(&[("QScale", self.all(|c| c.dtype == Dtype::E4m3))]),
            first(&[
                ("BlockScales", self.all(|c| c.dtype == Dtype::Mxfp8)),
                ("KvScales", has_fp8_keys),
            ]),
        ]
    }
}

fn option(name: &str) -> TokenStream {
    let name = format_ident!("{name}");
    quote!(signature::option::#name)
}

/// An mxfp8 tensor holds e4m3; its scales are apart.
fn rust_type(dtype: Dtype) -> TokenStream {
    match dtype {
        Dtype::F32 => quote!(::core::primitive::f32),
        Dtype::F16 => quote!(::attn::f16),
        Dtype::Bf16 => quote!(::attn::bf16),
        _ => quote!(::attn::F8E4M3),
    }
}

/// The type of a fresh call's state, and the impls for `name`. They expect `signature` to be in scope.
pub(crate) fn of(table: &Table, name: &Ident) -> (TokenStream, TokenStream) {
    let configs = Configs(distinct(table.cells.iter().map(|cell| cell.config)));
    let needs = configs.needed().map(|needed| needed.map_or(quote!(signature::Nothing), option));
    let taken = configs.taken().map(option);

    let with_dtypes = |marker: TokenStream, dtypes: fn(&Config) -> Vec<Dtype>| {
        let stored = |dtype| if dtype == Dtype::Mxfp8 { Dtype::E4m3 } else { dtype };
        let built = table.cells.iter().filter(is_built);
        let lists = distinct(
            built.map(|cell| dtypes(&cell.config).into_iter().map(stored).collect::<Vec<_>>()),
        );
        let impls = lists.into_iter().map(|list| {
            let types = list.into_iter().map(rust_type);
            quote!(impl signature::#marker<#(#types),*> for #name {})
        });
        impls.collect::<TokenStream>()
    };
    let reads = with_dtypes(quote!(Reads), |c| vec![c.dtype, c.kv_dtype]);
    let writes = with_dtypes(quote!(Writes), |c| vec![c.dtype, c.out_dtype]);
    let merges = with_dtypes(quote!(Merges), |c| vec![c.out_dtype]);
    (
        quote!(signature::Needs<#(#needs),*>),
        quote!(#reads #writes #merges #(impl signature::Takes<#taken> for #name {})*),
    )
}
