//! Reading PyTorch's tensors.

use std::str::FromStr;
use std::sync::Mutex;

use attn_runtime::request::{Array, Element, Geometry, IndexArray, Operand};
use attn_spec::Dtype;
use attn_spec::function::InputType;
use attn_spec::text::unknown;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{Error, Result, require};
use crate::gpu::lock;

pub(crate) type Tensor<'py> = Bound<'py, PyAny>;

/// The positions of batch, sequence and heads among a tensor's axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Axes(pub(crate) [usize; 3]);

impl Axes {
    pub(crate) const BSHD: Self = Self([0, 1, 2]);
    pub(crate) const BHSD: Self = Self([0, 2, 1]);
}

impl FromStr for Axes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "bshd" => Ok(Self::BSHD),
            "bhsd" => Ok(Self::BHSD),
            "sbhd" => Ok(Self([1, 0, 2])),
            _ => Err(unknown("order of axes", text, &["bshd", "bhsd", "sbhd"]).into()),
        }
    }
}

/// How the axes of a tensor stand for `[batch, sequence, heads, dim]`.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Batched(Axes),
    /// `[tokens, heads, dim]`.
    Packed,
    /// `[batch, heads, queries, keys]`, of which leading axes may be left out.
    Scores,
    /// `[positions, channels]`.
    Table,
}

/// The name of a `torch.dtype`, without its module.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Kind(pub(crate) &'static str);

impl Kind {
    fn of(tensor: &Tensor) -> PyResult<Self> {
        // torch has a few dozen dtypes, and one object for each.
        static SEEN: Mutex<Vec<(Py<PyAny>, Kind)>> = Mutex::new(Vec::new());
        let dtype = tensor.getattr(intern!(tensor.py(), "dtype"))?;
        if let Some((_, kind)) = lock(&SEEN).iter().find(|(seen, _)| seen.is(&dtype)) {
            return Ok(*kind);
        }
        let kind = Self(dtype.str()?.to_string().replace("torch.", "").leak());
        lock(&SEEN).push((dtype.unbind(), kind));
        Ok(kind)
    }

    pub(crate) fn dtype(name: &str) -> Option<Dtype> {
        match name {
            "float16" => Some(Dtype::F16),
            "bfloat16" => Some(Dtype::Bf16),
            "float32" => Some(Dtype::F32),
            "float8_e4m3fn" => Some(Dtype::E4m3),
            _ => None,
        }
    }

    /// The names of the dtypes that stand for `element`.
    pub(crate) fn holding(element: Element) -> &'static [&'static str] {
        match element {
            Element::F32 => &["float32"],
            Element::I32 => &["int32"],
            Element::E8M0 => &["float8_e8m0fnu", "uint8"],
            Element::U8 => &["uint8"],
            Element::U64 => &["int64", "uint64"],
        }
    }

    pub(crate) fn input_type(name: &str) -> Option<InputType> {
        match name {
            "bool" => Some(InputType::Bool),
            "int32" => Some(InputType::I32),
            "float32" => Some(InputType::F32),
            "float16" => Some(InputType::F16),
            "bfloat16" => Some(InputType::Bf16),
            _ => None,
        }
    }

    /// The error for a tensor called `name` that has this dtype, and must have one of `allowed`.
    pub(crate) fn is_wrong(self, name: &str, allowed: &[&str]) -> Error {
        let allowed = allowed.join(" or ");
        Error::Invalid(format!("{name} is {}, and must be {allowed}; convert it with `to`", self.0))
    }
}

/// Reads the tensors of one call, which must all be on one GPU.
///
/// The copies that it makes live as long as it does. PyTorch's allocator hands their memory only to later work
/// on the same stream, so that is long enough.
pub(crate) struct Reader<'py> {
    pub(crate) ordinal: usize,
    first: &'static str,
    copies: Vec<Tensor<'py>>,
}

impl<'py> Reader<'py> {
    pub(crate) fn on_gpu_of(name: &'static str, tensor: &Tensor<'py>) -> Result<Self> {
        require!(
            tensor.getattr(intern!(tensor.py(), "is_cuda"))?.is_truthy()?,
            "{name} is on {}, and attn runs on CUDA tensors; move it with `to(\"cuda\")`",
            tensor.getattr("device")?
        );
        let ordinal = tensor.call_method0(intern!(tensor.py(), "get_device"))?.extract()?;
        Ok(Self { ordinal, first: name, copies: Vec::new() })
    }

    fn address(&self, name: &str, tensor: &Tensor) -> Result<u64> {
        let py = tensor.py();
        let ordinal: isize = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
        require!(
            ordinal == self.ordinal as isize,
            "{name} is on {}, and {} is on cuda:{}; move it with `to`",
            tensor.getattr("device")?,
            self.first,
            self.ordinal
        );
        Ok(tensor.call_method0(intern!(py, "data_ptr"))?.extract()?)
    }

    fn contiguous(&mut self, tensor: &Tensor<'py>) -> Result<Tensor<'py>> {
        let copy = tensor.call_method0(intern!(tensor.py(), "contiguous"))?;
        self.copies.push(copy.clone());
        Ok(copy)
    }

    /// The address and the geometry of a tensor that is only read. It is copied if its last axis has gaps.
    pub(crate) fn strided(
        &mut self,
        name: &str,
        tensor: &Tensor<'py>,
        shape: Shape,
    ) -> Result<(u64, Geometry, Kind)> {
        let (sizes, strides) = sizes_and_strides(name, tensor, shape)?;
        if strides[3] != 1 && sizes[3] > 1 && !sizes.contains(&0) {
            let copy = self.contiguous(tensor)?;
            return self.strided(name, &copy, shape);
        }
        Ok((self.address(name, tensor)?, Geometry::strided(sizes, strides)?, Kind::of(tensor)?))
    }

    pub(crate) fn operand(
        &mut self,
        name: &str,
        tensor: &Tensor<'py>,
        shape: Shape,
    ) -> Result<Operand> {
        let (address, geometry, kind) = self.strided(name, tensor, shape)?;
        Ok(Operand { address, dtype: operand_dtype(name, kind)?, geometry })
    }

    /// A tensor that the call writes, which therefore cannot be copied.
    pub(crate) fn written(&self, name: &str, tensor: &Tensor, shape: Shape) -> Result<Operand> {
        let (sizes, strides) = sizes_and_strides(name, tensor, shape)?;
        let in_context = |error| Error::Invalid(format!("{name}: {error}"));
        let geometry = Geometry::strided(sizes, strides).map_err(in_context)?;
        geometry.check_writable(usize::MAX).map_err(in_context)?;
        let dtype = operand_dtype(name, Kind::of(tensor)?)?;
        Ok(Operand { address: self.address(name, tensor)?, dtype, geometry })
    }

    /// The elements of a tensor in order, from a copy if they do not lie so.
    pub(crate) fn array(&mut self, name: &str, tensor: &Tensor<'py>) -> Result<(Array, Kind)> {
        let tensor = self.contiguous(tensor)?;
        let len = tensor.call_method0(intern!(tensor.py(), "numel"))?.extract()?;
        Ok((Array { address: self.address(name, &tensor)?, len }, Kind::of(&tensor)?))
    }

    pub(crate) fn array_of(
        &mut self,
        element: Element,
        name: &str,
        tensor: &Tensor<'py>,
    ) -> Result<Array> {
        let ((array, kind), allowed) = (self.array(name, tensor)?, Kind::holding(element));
        if allowed.contains(&kind.0) { Ok(array) } else { Err(kind.is_wrong(name, allowed)) }
    }

    pub(crate) fn indices(&mut self, name: &str, tensor: &Tensor<'py>) -> Result<IndexArray> {
        match self.array(name, tensor)? {
            (array, Kind("int32")) => Ok(IndexArray { array, is_i64: false }),
            (array, Kind("int64")) => Ok(IndexArray { array, is_i64: true }),
            (_, kind) => Err(kind.is_wrong(name, &["int32", "int64"])),
        }
    }
}

fn operand_dtype(name: &str, kind: Kind) -> Result<Dtype> {
    let allowed = ["float16", "bfloat16", "float32", "float8_e4m3fn"];
    Kind::dtype(kind.0).ok_or_else(|| kind.is_wrong(name, &allowed))
}

pub(crate) fn sizes(tensor: &Tensor) -> PyResult<Vec<usize>> {
    tensor.getattr(intern!(tensor.py(), "shape"))?.extract()
}

/// The entries that each sequence has in a block table.
pub(crate) fn table_width(table: &Tensor) -> Result<usize> {
    match sizes(table)?[..] {
        [_, width] => Ok(width),
        ref other => {
            Err(Error::Invalid(format!("block_table is {other:?}, and must be [sequences, pages]")))
        }
    }
}

/// As `[batch, sequence, heads, dim]`.
fn sizes_and_strides(
    name: &str,
    tensor: &Tensor,
    shape: Shape,
) -> Result<([usize; 4], [usize; 4])> {
    let py = tensor.py();
    let tuple = |numbers: Tensor<'_>| Ok::<_, PyErr>(numbers.cast_into::<PyTuple>()?.unbind());
    let sizes = tuple(tensor.getattr(intern!(py, "shape"))?)?.into_bound(py);
    let strides = tuple(tensor.call_method0(intern!(py, "stride"))?)?.into_bound(py);
    let (ranks, meaning) = match shape {
        Shape::Batched(_) => (4..=4, "4 axes, in the order of `axes`"),
        Shape::Packed => (3..=3, "the axes [tokens, heads, dim]"),
        Shape::Scores => (1..=4, "the last axes of [batch, heads, queries, keys]"),
        Shape::Table => (2..=2, "the axes [positions, channels]"),
    };
    let rank = sizes.len();
    require!(
        ranks.contains(&rank),
        "{name} is {:?}, and must have {meaning}",
        self::sizes(tensor)?
    );
    let places = match shape {
        Shape::Batched(Axes([batch, sequence, heads])) => [batch, sequence, heads, 3].map(Some),
        Shape::Packed => [None, Some(0), Some(1), Some(2)],
        Shape::Scores => [4, 2, 3, 1].map(|from_end| rank.checked_sub(from_end)),
        Shape::Table => [None, Some(0), None, Some(1)],
    };
    let (mut all_sizes, mut all_strides) = ([1; 4], [0; 4]);
    for (axis, place) in places.into_iter().enumerate() {
        if let Some(place) = place {
            all_sizes[axis] = sizes.get_borrowed_item(place)?.extract()?;
            all_strides[axis] = strides.get_borrowed_item(place)?.extract()?;
        }
    }
    Ok((all_sizes, all_strides))
}
