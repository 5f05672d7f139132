//! What a call writes, for callers that allocate it.

use attn_spec::Dtype;
use attn_spec::inputs::{Access, Role};

use super::{Array, Geometry, Gradients, Operand, Request};
use crate::Result;

/// One contiguous result of a call.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its name in the files of `attn run`.
    pub name: &'static str,
    /// The dtype of its elements.
    pub dtype: Dtype,
    /// Its shape. A packed call's results have no batch axis.
    pub dims: Vec<usize>,
    /// Whether every element is written. A packed call leaves out the tokens of no sequence.
    pub is_covered: bool,
    place: Place,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Out(Geometry),
    /// The gradient of Q, K or V.
    Gradient(usize, Geometry),
    DBias(Geometry),
    Array(Role),
}

impl Request {
    /// A forward call whose output is yet to be attached. Q stands in for it.
    pub fn of_inputs(inputs: [Operand; 3]) -> Self {
        Self::new(inputs, inputs[0])
    }

    /// The backward pass of this call, whose gradients are yet to be attached. `out` and `lse` must be what
    /// the forward pass wrote.
    pub fn backward(mut self, d_out: Operand) -> Self {
        for role in Role::ALL.into_iter().filter(|role| role.access() == Access::Statistic) {
            self.arrays[role] = None;
        }
        self.options.splits = None;
        let of_inputs = [self.q, self.k, self.v];
        Self { gradients: Some(Gradients { d_out, of_inputs, d_bias: None }), ..self }
    }

    /// The output's `[batch, queries, heads, V's head dim]`.
    pub fn out_shape(&self) -> [usize; 4] {
        let [batch, queries, heads, _] = self.q.geometry.shape();
        [batch, queries, heads, self.v.geometry.shape()[3]]
    }

    /// The results of the forward pass: the output in `dtype`, and then `statistics`.
    pub fn forward_outputs(
        &self,
        dtype: Dtype,
        statistics: impl IntoIterator<Item = Role>,
    ) -> Result<Vec<Output>> {
        let out = self.tensor_output("out", dtype, self.out_shape(), Place::Out)?;
        Ok([out]
            .into_iter()
            .chain(statistics.into_iter().map(|role| self.array_output(role)))
            .collect())
    }

    /// The results of the backward pass: the gradients of Q, K and V, and then of each array that has one.
    pub fn backward_outputs(&self) -> Result<Vec<Output>> {
        let inputs = [("dq", &self.q), ("dk", &self.k), ("dv", &self.v)].into_iter().enumerate();
        let tensors = inputs.map(|(index, (name, input))| {
            let place = |geometry| Place::Gradient(index, geometry);
            self.tensor_output(name, input.dtype, input.geometry.shape(), place)
        });
        let given = self.given();
        let arrays = Role::ALL.into_iter().filter(|role| {
            role.access() == Access::Gradient
                && role.methods().iter().all(|&one| given.contains(one))
        });
        tensors.chain(arrays.map(|role| Ok(self.array_output(role)))).collect()
    }

    /// One more result of the backward pass, which a kernel with `bias_grad` can give if the call has a bias. It is
    /// `[batch, heads, queries, keys]`.
    pub fn d_bias_output(&self) -> Result<Option<Output>> {
        let Some(bias) = &self.bias else { return Ok(None) };
        let [batch, queries, heads, keys] = bias.geometry.shape();
        let dims = [batch, heads, queries, keys];
        let place = Place::DBias(Geometry::contiguous(dims, [0, 2, 1])?);
        let (name, dtype) = ("d_bias", bias.dtype);
        Ok(Some(Output { name, dtype, dims: dims.into(), is_covered: true, place }))
    }

    /// Has the call write `output` at `address`.
    pub fn attach(&mut self, output: &Output, address: u64) {
        let operand = |geometry| Operand { address, dtype: output.dtype, geometry };
        match output.place {
            Place::Out(geometry) => self.out = operand(geometry),
            Place::Gradient(index, geometry) => {
                self.gradients.iter_mut().for_each(|all| all.of_inputs[index] = operand(geometry))
            }
            Place::DBias(geometry) => {
                self.gradients.iter_mut().for_each(|all| all.d_bias = Some(operand(geometry)))
            }
            Place::Array(role) => {
                self.arrays[role] = Some(Array { address, len: output.elements() })
            }
        }
    }

    fn tensor_output(
        &self,
        name: &'static str,
        dtype: Dtype,
        shape: [usize; 4],
        place: impl FnOnce(Geometry) -> Place,
    ) -> Result<Output> {
        let is_packed = self.sizes().is_packed();
        let dims = shape[usize::from(is_packed && shape[0] == 1)..].to_vec();
        let place = place(Geometry::contiguous(shape, [0, 1, 2])?);
        Ok(Output { name, dtype, dims, is_covered: !is_packed, place })
    }

    fn array_output(&self, role: Role) -> Output {
        let (name, dims, place) = (role.name(), self.dims_of(role), Place::Array(role));
        let is_covered = !self.sizes().is_packed() && role.access() != Access::Gradient;
        Output { name, dtype: Dtype::F32, dims, is_covered, place }
    }
}

impl Output {
    /// How many elements it has.
    pub fn elements(&self) -> usize {
        self.dims.iter().copied().fold(1, usize::saturating_mul)
    }
}
