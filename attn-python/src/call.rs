//! The forward pass, the backward pass and the sorting of tiles.

use std::sync::Arc;

use attn_runtime::engine::Engine;
use attn_runtime::engine::on_demand::{Work, sorted_for};
use attn_runtime::request::{
    Dropout, Element, Gradients, InputArray, InputArrays, MaskOperand, Request, Role, Splits,
};
use attn_spec::{Config, Key};
use pyo3::prelude::*;

use crate::engines::Engines;
use crate::error::{Error, Result, require};
use crate::gpu::Gpu;
use crate::host;
use crate::route::Need;
use crate::tensor::{self, Axes, Kind, Reader, Shape, Tensor};
use crate::wording::{Integer, Real, Slot, Wording};

/// The values that a call's text leaves open: tensors, reals and integers.
type Values<'py> = (Vec<Tensor<'py>>, Vec<f32>, Vec<i64>);

/// Every call that has one text for its options.
#[pyclass(frozen, module = "attn_kernels._native")]
pub(crate) struct Call {
    wording: Wording,
    engines: Engines<Need>,
    /// The axes of Q, and those of K and V.
    shapes: [Shape; 2],
}

#[pymethods]
impl Call {
    #[new]
    fn new(text: &str) -> Result<Self> {
        let wording = Wording::read(text)?;
        let batched = Shape::Batched(wording.axes.unwrap_or(Axes::BSHD));
        let shapes = ["cu_seqlens_q", "cu_seqlens_kv"]
            .map(|starts| if wording.has_tensor(starts) { Shape::Packed } else { batched });
        Ok(Self { wording, engines: Engines::default(), shapes })
    }

    /// The axes of Q that the log-sum-exp has, in its order.
    #[getter]
    fn row_axes(&self) -> Vec<usize> {
        match self.shapes[0] {
            Shape::Batched(Axes([batch, sequence, heads])) => vec![batch, heads, sequence],
            _ => vec![1, 0],
        }
    }

    /// The axes of a result from the outermost in memory to the innermost, unless it is contiguous.
    #[getter]
    fn memory_order(&self) -> Option<[usize; 4]> {
        let axes = self.wording.axes.unwrap_or(Axes::BSHD);
        let in_memory = self.wording.out_order.filter(|&order| order != axes)?;
        let mut order = [3; 4];
        (0..3).for_each(|axis| order[in_memory.0[axis]] = axes.0[axis]);
        Some(order)
    }

    #[getter]
    fn out_dtype(&self) -> Option<&str> {
        self.wording.out_dtype.as_deref()
    }

    #[getter]
    fn gives_lse(&self) -> bool {
        self.wording.gives_lse
    }

    #[getter]
    fn gives_max_logit(&self) -> bool {
        self.wording.gives_max_logit
    }

    #[getter]
    fn gives_d_bias(&self) -> bool {
        self.wording.gives_d_bias
    }

    /// Whether it has dropout, and no seed on the host or on the device.
    #[getter]
    fn needs_seed(&self) -> bool {
        let wording = &self.wording;
        let is_seeded = wording.has_integer(Integer::Seed) || wording.has_tensor("dropout_state");
        wording.reals.contains(&Real::Dropout) && !is_seeded
    }

    /// What messages call each of its tensors.
    #[getter]
    fn tensor_names(&self) -> Vec<&str> {
        self.wording.tensors.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// `heads` are Q, K, V and the output. `statistics` are the log-sum-exp and the highest logits, as asked for.
    fn forward<'py>(
        &self,
        heads: [Tensor<'py>; 4],
        scale: Option<f32>,
        values: Values<'py>,
        statistics: Vec<Tensor<'py>>,
    ) -> Result<()> {
        let [q, k, v, out] = &heads;
        let mut reader = Reader::on_gpu_of("q", q)?;
        let mut request = self.request(&mut reader, [q, k, v], scale, &values)?;
        request.out = reader.written("out", out, self.shapes[0])?;
        require!(
            self.wording.out_dtype.is_some() || !Key::OutDtype.is_required_with(request.q.dtype),
            "FP8 queries have no default for the output's dtype; give `out_dtype`, such as torch.bfloat16"
        );
        let asked = [(Role::Lse, self.gives_lse()), (Role::MaxLogit, self.gives_max_logit())];
        for ((role, _), tensor) in
            asked.into_iter().filter(|(_, is_asked)| *is_asked).zip(&statistics)
        {
            request.arrays[role] = Some(reader.array_of(Element::F32, role.name(), tensor)?);
        }
        self.attend(&reader, q, request)
    }

    /// `heads` are Q, K, V, the output, its gradient, and those of the first three. `rest` are the
    /// log-sum-exp and, where there are any, the gradients of that, of the sinks and of the bias.
    fn backward<'py>(
        &self,
        heads: [Tensor<'py>; 8],
        scale: Option<f32>,
        values: Values<'py>,
        rest: [Option<Tensor<'py>>; 4],
    ) -> Result<()> {
        let [lse, d_lse, d_sinks, d_bias] = &rest;
        let ([q, k, v, out, d_out, dq, dk, dv], [queries, keys]) = (&heads, self.shapes);
        let mut reader = Reader::on_gpu_of("q", q)?;
        let forward = self.request(&mut reader, [q, k, v], scale, &values)?;
        let d_out = reader.operand("d_out", d_out, queries)?;
        let mut request = forward.backward(d_out);
        request.out = reader.operand("out", out, queries)?;
        let of_inputs = [
            reader.written("dq", dq, queries)?,
            reader.written("dk", dk, keys)?,
            reader.written("dv", dv, keys)?,
        ];
        let d_bias = d_bias.as_ref().map(|one| reader.written("d_bias", one, Shape::Scores));
        request.gradients = Some(Gradients { d_out, of_inputs, d_bias: d_bias.transpose()? });
        if let (Some(lse), Some(d_lse)) = (lse, d_lse) {
            let (own, needed) = (tensor::sizes(d_lse)?, tensor::sizes(lse)?);
            require!(own == needed, "d_lse is {own:?}, and must be {needed:?} like lse");
        }
        for (role, tensor) in [(Role::Lse, lse), (Role::DLse, d_lse), (Role::DSinks, d_sinks)] {
            let Some(tensor) = tensor else { continue };
            request.arrays[role] = Some(reader.array_of(Element::F32, role.name(), tensor)?);
        }
        self.attend(&reader, q, request)
    }

    /// `heads` are Q, K and V. It gives the lists, and what they were sorted for.
    fn sort_tiles<'py>(
        &self,
        heads: [Tensor<'py>; 3],
        scale: Option<f32>,
        values: Values<'py>,
    ) -> Result<(Tensor<'py>, i64, i64)> {
        let [q, k, v] = &heads;
        let mut reader = Reader::on_gpu_of("q", q)?;
        let mut request = self.request(&mut reader, [q, k, v], scale, &values)?;
        request.out.dtype = self.out_dtype().and_then(Kind::dtype).unwrap_or(request.q.dtype);
        let engine = self.engine(q.py(), &reader, &mut request)?;
        let (buffer, lists) = host::allocate(q, engine.selector().sorted_tiles_bytes(&request)?)?;
        // SAFETY: as in `attend`.
        let sorted = unsafe {
            Gpu::get(reader.ordinal)?.run(q.py(), &engine, Work::Sort(&request, buffer))
        }?;
        let [forward, backward] = sorted.unwrap_or_default().map(u64::cast_signed);
        Ok((lists, forward, backward))
    }
}

impl Call {
    /// The engine for `request`. If the GPU chooses the mode, `request` no longer names one afterwards.
    fn engine(&self, py: Python, reader: &Reader, request: &mut Request) -> Result<Arc<Engine>> {
        let functions = self.wording.functions;
        let (visible, score) = (functions.has_visible(), functions.has_score());
        let is_backward = request.gradients.is_some();
        let is_training = self.wording.is_training || is_backward;
        let need = Need {
            config: Config { functions, visible, score, ..request.config() },
            is_decoding: !is_backward && request.is_decoding(),
            is_training,
            learns_bias: self.wording.gives_d_bias,
            is_unordered: is_training
                && self.wording.is_unordered
                && !host::must_be_deterministic(py)?,
            // Padding would hide that the head dims of Q and K disagree.
            can_pad: request.q.geometry.shape()[3] == request.k.geometry.shape()[3],
        };
        if self.wording.modes.by_gpu {
            let is_mode = |key| matches!(key, Key::Quant | Key::Accum);
            request.options.chosen =
                self.wording.chosen.iter().filter(|(key, _)| !is_mode(*key)).collect();
        }
        self.engines.get(py, (reader.ordinal, need), |planner, _| {
            planner.attention(&need, &self.wording.modes)
        })
    }

    fn attend(&self, reader: &Reader, q: &Tensor, mut request: Request) -> Result<()> {
        let engine = self.engine(q.py(), reader, &mut request)?;
        // `choose` also knows the output, so it gives the better reason.
        let explain = |error| engine.choose(Work::Attend(&request)).err().unwrap_or(error);
        let workspace = match engine.selector().workspace_bytes(&request).map_err(explain)? {
            0 => None,
            bytes => Some(host::allocate(q, bytes)?),
        };
        request.arrays[Role::Workspace] = workspace.as_ref().map(|(array, _)| *array);
        // SAFETY: every buffer is that of a live tensor on this GPU, with the tensor's own shape and strides.
        // As for any operator, the caller orders their uses on other streams.
        unsafe { Gpu::get(reader.ordinal)?.run(q.py(), &engine, Work::Attend(&request)) }.map(drop)
    }

    /// A forward request without its results.
    fn request<'py>(
        &self,
        reader: &mut Reader<'py>,
        [q, k, v]: [&Tensor<'py>; 3],
        scale: Option<f32>,
        (tensors, reals, integers): &Values<'py>,
    ) -> Result<Request> {
        let (wording, [queries, keys]) = (&self.wording, self.shapes);
        require!(
            [tensors.len(), reals.len(), integers.len()]
                == [wording.tensors.len(), wording.reals.len(), wording.integers.len()],
            "the operator's values are not those that its options name; call `attn_kernels.attention`"
        );
        let mut request = Request::of_inputs([
            reader.operand("q", q, queries)?,
            reader.operand("k", k, keys)?,
            reader.operand("v", v, keys)?,
        ]);
        request.options.chosen = wording.chosen;
        request.options.scale = scale;
        self.give_tensors(reader, &mut request, tensors)?;
        self.give_numbers(&mut request, reals, integers)?;
        Ok(request)
    }

    fn give_tensors<'py>(
        &self,
        reader: &mut Reader<'py>,
        request: &mut Request,
        tensors: &[Tensor<'py>],
    ) -> Result<()> {
        let mut inputs = Vec::new();
        for ((name, slot), tensor) in self.wording.tensors.iter().zip(tensors) {
            let mut mask = || match reader.strided(name, tensor, Shape::Scores)? {
                (address, geometry, Kind("bool")) => Ok(MaskOperand { address, geometry }),
                (.., kind) => Err(Error::Invalid(format!(
                    "{name} is {}, and must be bool; give what is added to the scores as `bias`",
                    kind.0
                ))),
            };
            match slot {
                Slot::AttnMask => request.attn_mask = Some(mask()?),
                Slot::BlockMask => request.block_mask = Some(mask()?).zip(self.wording.block_side),
                Slot::Bias => request.bias = Some(reader.operand(name, tensor, Shape::Scores)?),
                Slot::KRope => {
                    request.k_rope = Some(reader.operand(name, tensor, self.shapes[1])?)
                }
                Slot::SortedTiles => {
                    request.arrays[Role::SortedTiles] =
                        Some(reader.array_of(Element::U8, name, tensor)?);
                }
                Slot::Input(input, element) => {
                    let (array, kind) = reader.array(name, tensor)?;
                    require!(Kind::input_type(kind.0) == Some(*element), "{name} is no {element}");
                    let shaped = InputArray::new(*element, &tensor::sizes(tensor)?)?;
                    inputs.push((input.as_str(), shaped.at(array.address)));
                }
                Slot::Array(roles) => {
                    let (array, kind) = reader.array(name, tensor)?;
                    let holding = |role: &Role| Kind::holding(role.element());
                    let role = *(roles.iter().find(|role| holding(role).contains(&kind.0)))
                        .ok_or_else(|| {
                            kind.is_wrong(
                                name,
                                &roles.iter().map(holding).collect::<Vec<_>>().concat(),
                            )
                        })?;
                    request.arrays[role] = Some(array);
                    if role == Role::BlockTable {
                        request.options.table_width = Some(tensor::table_width(tensor)?);
                    }
                }
            }
        }
        if !inputs.is_empty() {
            request.inputs = InputArrays::new(self.wording.functions, inputs)?;
        }
        Ok(())
    }

    fn give_numbers(&self, request: &mut Request, reals: &[f32], integers: &[i64]) -> Result<()> {
        let (wording, options) = (&self.wording, &mut request.options);
        for (real, &value) in wording.reals.iter().zip(reals) {
            match real {
                Real::Softcap => options.softcap = Some(value),
                Real::Dropout => {
                    options.dropout = Some(Dropout { probability: value, seed: 0, offset: 0 })
                }
            }
        }
        options.splits = wording.splits_automatically.then_some(Splits::Auto);
        let (mut window, mut sorted) = ([None; 2], None);
        for (&(name, integer), &value) in wording.integers.iter().zip(integers) {
            let count = || {
                let how = if name.starts_with("window") { "; None is every key" } else { "" };
                usize::try_from(value).map_err(|_| {
                    Error::Invalid(format!("{name} is {value}, and cannot be negative{how}"))
                })
            };
            let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
            let bits = value.cast_unsigned();
            match integer {
                Integer::WindowLeft => window[0] = Some(count()?),
                Integer::WindowRight => window[1] = Some(count()?),
                Integer::MaxQLen => options.max_q_len = Some(count()?),
                Integer::MaxKvLen => options.max_kv_len = Some(count()?),
                Integer::Splits => options.splits = Some(Splits::Count(narrow(count()?))),
                Integer::SplitSize => options.splits = Some(Splits::Size(narrow(count()?))),
                Integer::Seed => options.dropout.iter_mut().for_each(|one| one.seed = bits),
                Integer::Offset => options.dropout.iter_mut().for_each(|one| one.offset = bits),
                Integer::SortedForForward => sorted.get_or_insert([0; 2])[0] = bits,
                Integer::SortedForBackward => sorted.get_or_insert([0; 2])[1] = bits,
            }
        }
        options.window = wording.has_window.then_some(window);
        request.sorted_tiles = sorted.map(sorted_for);
        Ok(())
    }
}
