//! The safetensors files that `attn run` reads and writes.

use std::path::Path;

use attn_build::files::write_whole;
use attn_spec::Dtype;
use attn_spec::text::quote;
use safetensors::tensor::TensorView;
use safetensors::{Dtype as Stored, SafeTensors};

use crate::failure::{Failure, Result};
use crate::output::tell;
use crate::tensor::HostTensor;

const DTYPES: [(Stored, Dtype); 4] = [
    (Stored::F16, Dtype::F16),
    (Stored::BF16, Dtype::Bf16),
    (Stored::F32, Dtype::F32),
    (Stored::F8_E4M3, Dtype::E4m3),
];

/// Metadata that would change the result, and so must never be passed over.
const OPTIONS: [&str; 4] = ["softcap", "splits", "window_left", "window_right"];

/// An input file that is known to be whole.
pub(super) struct Input<'a> {
    name: String,
    tensors: SafeTensors<'a>,
    metadata: std::collections::HashMap<String, String>,
}

impl<'a> Input<'a> {
    pub(super) fn parse(path: &Path, bytes: &'a [u8]) -> Result<Self> {
        let name = path.display().to_string();
        let damaged = |error| {
            Failure::input(format!("{name} is damaged, or is not a safetensors file: {error}"))
        };
        let metadata = SafeTensors::read_metadata(bytes)
            .map_err(damaged)?
            .1
            .metadata()
            .clone()
            .unwrap_or_default();
        Ok(Self { tensors: SafeTensors::deserialize(bytes).map_err(damaged)?, metadata, name })
    }

    fn wrong(&self, problem: String) -> Failure {
        Failure::input(format!("{}: {problem}", self.name))
    }

    pub(super) fn tensor(&self, name: &str) -> Result<HostTensor> {
        let tensor = self
            .tensors
            .tensor(name)
            .map_err(|_| self.wrong(format!("the tensor `{name}` is missing")))?;
        let dtype =
            DTYPES.iter().find(|(stored, _)| *stored == tensor.dtype()).map(|&(_, dtype)| dtype);
        let dtype = dtype.ok_or_else(|| {
            self.wrong(format!("`{name}` is {}, which no kernel reads", tensor.dtype()))
        })?;
        let shape = tensor.shape().try_into();
        let shape = shape.map_err(|_| {
            self.wrong(format!(
                "`{name}` is {:?}, and must be [batch, seq, heads, dim]",
                tensor.shape()
            ))
        })?;
        Ok(HostTensor { dtype, shape, bytes: tensor.data().to_vec() })
    }

    pub(super) fn scale(&self) -> Result<Option<f32>> {
        let parse = |text: &String| {
            text.trim()
                .parse()
                .map_err(|_| self.wrong(format!("the scale {} is not a number", quote(text))))
        };
        self.metadata.get("scale").map(parse).transpose()
    }

    /// Fails if the file holds something that the call would leave unused.
    pub(super) fn check_all_used(&self) -> Result {
        let tensors =
            self.tensors.names().into_iter().filter(|name| !["q", "k", "v"].contains(name));
        if let Some(unused) = tensors
            .chain(OPTIONS.into_iter().filter(|&name| self.metadata.contains_key(name)))
            .min()
        {
            return Err(self.wrong(format!(
                "the variant has no use for {}; remove it, or choose a variant that has",
                quote(unused)
            )));
        }
        // PyTorch writes `format`.
        for name in
            self.metadata.keys().filter(|name| !["scale", "format"].contains(&name.as_str()))
        {
            tell(
                "warning",
                format!("{}: the metadata {} means nothing to attn", self.name, quote(name)),
            );
        }
        Ok(())
    }
}

pub(super) fn write(path: &Path, out: &HostTensor, lse: &[u8]) -> Result {
    let [batch, q_len, heads, _] = out.shape;
    let stored = DTYPES
        .iter()
        .find(|(_, dtype)| *dtype == out.dtype)
        .map_or(Stored::U8, |&(stored, _)| stored);
    let serialise = || {
        let out = TensorView::new(stored, out.shape.to_vec(), &out.bytes)?;
        safetensors::serialize(
            [("out", out), ("lse", TensorView::new(Stored::F32, vec![batch, heads, q_len], lse)?)],
            None,
        )
    };
    Ok(write_whole(path, &serialise().map_err(Failure::failed)?)?)
}
