//! Merging two results over disjoint keys, and the backward pass of that.

use attn_runtime::engine::on_demand::Work;
use attn_runtime::request::{Array, Element, MergeBackwardRequest, MergeRequest, Operand};
use pyo3::prelude::*;

use crate::engines::run_helper;
use crate::error::{Result, require};
use crate::tensor::{self, Reader, Shape, Tensor};

/// Reads outputs, each with its log-sum-exp, that are all shaped like the first.
struct Pairs<'py> {
    reader: Reader<'py>,
    shape: Shape,
    /// The sizes of a log-sum-exp.
    rows: Vec<usize>,
}

impl<'py> Pairs<'py> {
    fn like(first: &Tensor<'py>, axes: &str) -> Result<Self> {
        let mut reader = Reader::on_gpu_of("the first output", first)?;
        let is_packed = tensor::sizes(first)?.len() == 3;
        require!(
            !is_packed || axes == "bshd",
            "outputs with three axes are packed, as [tokens, heads, dim]; leave out `axes`"
        );
        let shape = if is_packed { Shape::Packed } else { Shape::Batched(axes.parse()?) };
        let [batch, queries, heads, _] =
            reader.operand("the first output", first, shape)?.geometry.shape();
        Ok(Self { reader, shape, rows: [batch, heads, queries][usize::from(is_packed)..].into() })
    }

    fn lse(&mut self, name: &str, tensor: &Tensor<'py>) -> Result<Array> {
        let (sizes, rows) = (tensor::sizes(tensor)?, &self.rows);
        require!(
            sizes == *rows,
            "{name} is {sizes:?}, and must be {rows:?}: heads come before queries"
        );
        self.reader.array_of(Element::F32, name, tensor)
    }

    fn read(&mut self, names: [&str; 2], out: &Tensor<'py>, lse: &Tensor<'py>) -> Result<Pair> {
        Ok((self.reader.operand(names[0], out, self.shape)?, self.lse(names[1], lse)?))
    }

    fn written(&mut self, out: &Tensor<'py>, lse: &Tensor<'py>) -> Result<Pair> {
        Ok((self.reader.written("a result", out, self.shape)?, self.lse("its lse", lse)?))
    }

    /// The two that are merged, which come first.
    fn parts(&mut self, outs: &[Tensor<'py>], lses: &[Tensor<'py>]) -> Result<[Pair; 2]> {
        Ok([
            self.read(["the first output", "the first lse"], &outs[0], &lses[0])?,
            self.read(["the second output", "the second lse"], &outs[1], &lses[1])?,
        ])
    }
}

type Pair = (Operand, Array);

/// `outs` and `lses` are the first part's, the second's, and where the merged ones go.
#[pyfunction]
pub(crate) fn merge<'py>(outs: [Tensor<'py>; 3], lses: [Tensor<'py>; 3], axes: &str) -> Result<()> {
    let mut pairs = Pairs::like(&outs[0], axes)?;
    let (parts, (out, lse)) = (pairs.parts(&outs, &lses)?, pairs.written(&outs[2], &lses[2])?);
    let request = MergeRequest { parts, out, lse: Some(lse) };
    run_helper(outs[0].py(), &pairs.reader, Work::Merge(&request))
}

/// `outs` and `lses` are the two parts', the gradients of the merged ones, and where those of the two parts go.
#[pyfunction]
pub(crate) fn merge_backward<'py>(
    outs: [Tensor<'py>; 5],
    lses: [Tensor<'py>; 5],
    axes: &str,
) -> Result<()> {
    let mut pairs = Pairs::like(&outs[0], axes)?;
    let parts = pairs.parts(&outs, &lses)?;
    let (d_out, d_lse) = pairs.read(["d_out", "d_lse"], &outs[2], &lses[2])?;
    let of_parts = [pairs.written(&outs[3], &lses[3])?, pairs.written(&outs[4], &lses[4])?];
    let request = MergeBackwardRequest { parts, d_out, d_lse: Some(d_lse), of_parts };
    run_helper(outs[0].py(), &pairs.reader, Work::MergeBackward(&request))
}
