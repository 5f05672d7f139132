//! The forward and backward passes on tensors, whatever their kernel's type.

use std::sync::Arc;

use attn::cudarc::driver::{CudaContext, DevicePtrMut};
use attn::{BlockSide, Dtype};
use attn_runtime::engine::Engine;
use attn_runtime::request::{self, Array, ByRole, InputArrays, Options, Request, Role};
use candle_core::{DType, Result, Tensor};

use crate::SortedTiles;
use crate::error::{invalid, wrap};
use crate::memory::{Inputs, Output, attn_dtype, candle_dtype, cuda_device};

/// Where a call's kernel comes from.
#[derive(Clone)]
pub(crate) enum Kernels {
    Annotated(Arc<Engine>),
    /// This finds them for a request, which it may put in another form.
    #[cfg_attr(not(feature = "default-variants"), expect(dead_code))]
    Found(fn(&Arc<CudaContext>, &mut Request) -> Result<Arc<Engine>>),
}

/// Everything that a call was given.
#[derive(Clone)]
pub(crate) struct Attention {
    kernels: Kernels,
    pub(crate) qkv: [Tensor; 3],
    /// The RoPE channels of the keys, where K has only the latent ones.
    pub(crate) k_rope: Option<Tensor>,
    /// `[batch, heads, queries, keys]`.
    pub(crate) bias: Option<Tensor>,
    /// It has the axes of the bias.
    pub(crate) attn_mask: Option<Tensor>,
    pub(crate) block_mask: Option<(Tensor, BlockSide)>,
    /// What the variant's functions read, by name.
    pub(crate) inputs: Vec<(&'static str, Tensor)>,
    /// What the array [`Role::SortedTiles`] was sorted for.
    pub(crate) sorted_tiles: Option<attn::SortedTiles>,
    pub(crate) arrays: ByRole<Tensor>,
    pub(crate) options: Options,
    pub(crate) out_dtype: Option<DType>,
}

/// What the forward pass writes beside the output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Statistics {
    None,
    Lse,
    LseAndMaxLogit,
}

/// The results of the forward pass.
pub(crate) struct Forward {
    pub(crate) out: Output,
    pub(crate) statistics: Vec<Output>,
}

impl Attention {
    pub(crate) fn new(kernels: Kernels, qkv: [&Tensor; 3]) -> Self {
        let (arrays, options) = Default::default();
        Self {
            kernels,
            qkv: qkv.map(Tensor::clone),
            k_rope: None,
            bias: None,
            attn_mask: None,
            block_mask: None,
            inputs: Vec::new(),
            sorted_tiles: None,
            arrays,
            options,
            out_dtype: None,
        }
    }

    pub(crate) fn give(&mut self, role: Role, tensor: &Tensor) {
        self.arrays[role] = Some(tensor.clone());
    }

    pub(crate) fn forward(&self, statistics: Statistics) -> Result<Forward> {
        let bias = self.bias_by_token()?;
        let (mut inputs, mut request) = self.request(bias.as_ref())?;
        let engine = self.engine(&mut inputs, &mut request)?;
        let dtype = self.out_dtype(&engine, &request)?;

        let statistics = [Role::Lse, Role::MaxLogit].into_iter().take(statistics as usize);
        let outputs = request.forward_outputs(dtype, statistics).map_err(wrap)?;
        let mut outputs = launch(&engine, inputs, request, &outputs)?;
        Ok(Forward { out: outputs.remove(0), statistics: outputs })
    }

    /// The inputs that [`Self::backward`] gives gradients for.
    pub(crate) fn differentiable(&self) -> Vec<Tensor> {
        let sinks = &self.arrays[Role::Sinks];
        self.qkv.iter().chain(sinks).chain(self.learned_bias()).cloned().collect()
    }

    /// The gradient of a bias costs a launch of its own, so only one that is tracked gets it.
    fn learned_bias(&self) -> Option<&Tensor> {
        self.bias.as_ref().filter(|bias| bias.track_op())
    }

    /// The gradients of [`Self::differentiable`].
    pub(crate) fn backward(
        &self,
        [out, lse]: &[Tensor; 2],
        d_out: &Tensor,
        d_lse: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (d_out, d_lse) = (d_out.contiguous()?, d_lse.map(Tensor::contiguous).transpose()?);
        let bias = self.bias_by_token()?;
        let (mut inputs, mut request) = self.request(bias.as_ref())?;
        request.out = inputs.operand("the output", out)?;
        request.arrays[Role::Lse] = Some(inputs.array(Role::Lse, lse)?);
        let mut request = request.backward(inputs.operand("d_out", &d_out)?);
        if let Some(d_lse) = &d_lse {
            request.arrays[Role::DLse] = Some(inputs.array(Role::DLse, d_lse)?);
        }
        let engine = self.engine(&mut inputs, &mut request)?;
        let mut outputs = request.backward_outputs().map_err(wrap)?;
        if self.learned_bias().is_some() {
            outputs.extend(request.d_bias_output().map_err(wrap)?);
        }
        let gradients = launch(&engine, inputs, request, &outputs)?;
        (gradients.into_iter().zip(self.differentiable()))
            .map(|(gradient, of)| gradient.into_tensor().reshape(of.shape()))
            .collect()
    }

    /// Sorts the tiles of both passes into new memory.
    pub(crate) fn sort_tiles(&self) -> Result<SortedTiles> {
        let bias = self.bias_by_token()?;
        let (mut inputs, mut request) = self.request(bias.as_ref())?;
        let engine = self.engine(&mut inputs, &mut request)?;
        // A call without tiles to sort needs no byte, and is refused below.
        let len = engine.selector().sorted_tiles_bytes(&request).map_err(wrap)?.max(1);
        let lists = Output::new(inputs.device, &[len], DType::U8, false)?;
        // SAFETY: each input was checked against its storage, which is on this device and locked, and
        // `lists` was made to measure. cudarc frees all of them in the order of the stream.
        let fit =
            unsafe { engine.sort_tiles(&inputs.stream, &request, lists.array()) }.map_err(wrap)?;
        drop(inputs);
        Ok(SortedTiles { fit, lists: lists.into_tensor() })
    }

    /// An input that has no gradient, and that autograd would want one for. It wants none for integers,
    /// such as a mask that compares variables.
    pub(crate) fn tracked_constant(&self) -> Option<(&'static str, &Tensor)> {
        let arrays = self.arrays.iter().filter(|(role, _)| *role != Role::Sinks);
        let k_rope = self.k_rope.iter().map(|k_rope| ("k_rope", k_rope));
        k_rope
            .chain(arrays.map(|(role, tensor)| (role.name(), tensor)))
            .chain(self.inputs.iter().map(|(name, tensor)| (*name, tensor)))
            .find(|(_, tensor)| tensor.track_op() && !tensor.dtype().is_int())
    }

    fn is_dense(&self) -> bool {
        self.arrays[Role::QStarts].is_none()
    }

    /// As the engine takes it: `[batch, queries, heads, keys]`.
    fn bias_by_token(&self) -> Result<Option<Tensor>> {
        let by_token = |bias: &Tensor| match bias.rank() {
            4 => bias.detach().transpose(1, 2),
            _ => Err(invalid!(
                "the bias is {:?}, and must be [batch, heads, queries, keys]",
                bias.dims()
            )),
        };
        self.bias.as_ref().map(by_token).transpose()
    }

    /// The request with Q standing in for the output.
    fn request<'a>(&'a self, bias: Option<&'a Tensor>) -> Result<(Inputs<'a>, Request)> {
        const DENSE: (usize, &str) = (4, "[batch, sequence, heads, dim]");
        const PACKED: (usize, &str) = (3, "[tokens, heads, dim]");
        const PAGES: (usize, &str) = (4, "[pages, page size, heads, dim]");
        let (of_q, of_kv) = match (self.is_dense(), &self.arrays[Role::BlockTable]) {
            (true, _) => (DENSE, DENSE),
            (false, None) => (PACKED, PACKED),
            (false, Some(_)) => (PACKED, PAGES),
        };
        let [q, k, v] = &self.qkv;
        let mut inputs = Inputs::on(cuda_device("q", q.device())?);
        let mut operand = |name, tensor: &'a Tensor, (rank, axes)| match tensor.rank() == rank {
            true => inputs.operand(name, tensor),
            false => Err(invalid!("{name} is {:?}, and must be {axes}", tensor.dims())),
        };
        let qkv = [operand("q", q, of_q)?, operand("k", k, of_kv)?, operand("v", v, of_kv)?];
        let k_rope = self.k_rope.as_ref().map(|rope| operand("k_rope", rope, of_kv)).transpose()?;
        let mut request = Request { k_rope, options: self.options, ..Request::of_inputs(qkv) };
        request.bias = bias.map(|bias| inputs.operand("the bias", bias)).transpose()?;
        if let Some(mask) = &self.attn_mask {
            request.attn_mask = Some(inputs.mask("attn_mask", mask)?);
        }
        if let Some((mask, side)) = &self.block_mask {
            request.block_mask = Some((inputs.mask("block_mask", mask)?, *side));
        }
        request.sorted_tiles = self.sorted_tiles;
        for (role, tensor) in self.arrays.iter() {
            request.arrays[role] = Some(inputs.array(role, tensor)?);
        }
        if let Some(table) = &self.arrays[Role::BlockTable] {
            let wrong =
                || invalid!("block_table is {:?}, and must be [sequences, pages]", table.dims());
            request.options.table_width = Some(table.dims2().map_err(|_| wrong())?.1);
        }
        Ok((inputs, request))
    }

    /// Finds the kernels for `request`, and gives it the arrays that their functions read.
    fn engine<'a>(&'a self, inputs: &mut Inputs<'a>, request: &mut Request) -> Result<Arc<Engine>> {
        let engine = match &self.kernels {
            Kernels::Annotated(engine) => engine.clone(),
            Kernels::Found(find) => find(inputs.stream.context(), request)?,
        };
        let arrays = (self.inputs.iter())
            .map(|(name, tensor)| Ok((*name, inputs.input(name, tensor)?)))
            .collect::<Result<Vec<_>>>()?;
        request.inputs = InputArrays::new(engine.selector().functions(), arrays).map_err(wrap)?;
        Ok(engine)
    }

    fn out_dtype(&self, engine: &Engine, request: &Request) -> Result<Dtype> {
        match self.out_dtype {
            Some(dtype) => attn_dtype("out_dtype", dtype),
            None if request.q.dtype != Dtype::E4m3 => Ok(request.q.dtype),
            None => match engine.selector().out_dtypes(request)[..] {
                // Selecting will say what is missing.
                [] => Ok(request.q.dtype),
                [only] => Ok(only),
                ref several => {
                    Err(invalid!("the output could be any of {several:?}; choose with `out_dtype`"))
                }
            },
        }
    }
}

/// Allocates `outputs`, and enqueues `request`, whose inputs came from `inputs`.
fn launch(
    engine: &Engine,
    inputs: Inputs,
    mut request: Request,
    outputs: &[request::Output],
) -> Result<Vec<Output>> {
    let mut allocated = Vec::new();
    for output in outputs {
        let dtype = candle_dtype(output.dtype);
        let memory = Output::new(inputs.device, &output.dims, dtype, output.is_covered)?;
        request.attach(output, memory.array().address);
        allocated.push(memory);
    }
    let stream = inputs.stream.clone();
    // Only `select` looks at the output's dtype, so only its refusal names the kernel that the call needs.
    let refusal = |error| wrap(engine.selector().select(&request).err().unwrap_or(error));
    let len = engine.selector().workspace_bytes(&request).map_err(refusal)?;
    // SAFETY: kernels read nothing of a workspace that they have not written.
    let mut workspace = (len > 0).then(|| unsafe { inputs.device.alloc::<u8>(len) }).transpose()?;
    let pointer = workspace.as_mut().map(|workspace| workspace.device_ptr_mut(&stream));
    request.arrays[Role::Workspace] = pointer.as_ref().map(|&(address, _)| Array { address, len });
    // SAFETY: each input was checked against its storage, which is on this device and locked. Outputs
    // and workspace were made to measure. cudarc frees all of them in the order of the stream.
    unsafe { engine.launch(&stream, &request) }.map_err(wrap)?;
    drop((pointer, inputs));
    stream.context().check_err().map_err(wrap)?;
    Ok(allocated)
}
