//! Tensors as the engine takes them: addresses that stay valid, and in order with other streams.

use std::sync::Arc;

use attn::Dtype;
use attn::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use attn_runtime::request::{Array, Element, Geometry, InputArray, MaskOperand, Operand, Role};
use attn_spec::function::InputType;
use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{
    CudaDevice, CudaStorage, DType, Device, Result, Shape, Storage, StorageRef, Tensor,
};

use crate::error::{invalid, wrap};

/// The same expression for a slice of any element type.
macro_rules! of_any {
    ($storage:expr, |$slice:ident| $value:expr) => {
        of_any!($storage, |$slice| $value, U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($storage:expr, |$slice:ident| $value:expr, $($case:ident)+) => {
        match $storage {
            $(CudaStorageSlice::$case($slice) => $value,)+
        }
    };
}

const DTYPES: [(DType, Dtype); 4] = [
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::Bf16),
    (DType::F32, Dtype::F32),
    (DType::F8E4M3, Dtype::E4m3),
];

pub(crate) fn attn_dtype(name: &str, dtype: DType) -> Result<Dtype> {
    let pair = DTYPES.iter().find(|pair| pair.0 == dtype);
    pair.map(|pair| pair.1)
        .ok_or_else(|| invalid!("{name} is {dtype:?}, and must be F16, BF16, F32 or F8E4M3"))
}

/// mxfp8 is stored as e4m3.
pub(crate) fn candle_dtype(dtype: Dtype) -> DType {
    DTYPES.iter().find(|pair| pair.1 == dtype).map_or(DType::F8E4M3, |pair| pair.0)
}

pub(crate) fn cuda_device<'a>(name: &str, device: &'a Device) -> Result<&'a CudaDevice> {
    match device {
        Device::Cuda(device) => Ok(device),
        _ => Err(invalid!("{name} is on {:?}, and must be on a CUDA device", device.location())),
    }
}

pub(crate) fn check_dtype(name: &str, tensor: &Tensor, allowed: &[DType]) -> Result<()> {
    match tensor.dtype() {
        dtype if allowed.contains(&dtype) => Ok(()),
        dtype => Err(invalid!("{name} is {dtype:?}, and must be among {allowed:?}")),
    }
}

/// `[tokens, heads, dim]` counts as a batch of 1.
fn with_batch(values: &[usize]) -> Option<[usize; 4]> {
    match *values {
        [tokens, heads, dim] => Some([1, tokens, heads, dim]),
        _ => values.try_into().ok(),
    }
}

/// The tensors that one launch reads. This must live until it is enqueued.
pub(crate) struct Inputs<'a> {
    pub(crate) device: &'a CudaDevice,
    pub(crate) stream: Arc<CudaStream>,
    locked: Vec<StorageRef<'a>>,
}

impl<'a> Inputs<'a> {
    pub(crate) fn on(device: &'a CudaDevice) -> Self {
        Self { device, stream: device.cuda_stream(), locked: Vec::new() }
    }

    /// A tensor of `[batch, sequence, heads, dim]` or `[tokens, heads, dim]`.
    pub(crate) fn operand(&mut self, name: &str, tensor: &'a Tensor) -> Result<Operand> {
        let (shape, strides) = (with_batch(tensor.dims()).zip(with_batch(tensor.stride())))
            .ok_or_else(|| invalid!("{name} is {:?}, and must have 3 or 4 dims", tensor.dims()))?;
        let geometry =
            Geometry::strided(shape, strides).map_err(|why| invalid!("{name}: {why}"))?;
        let (dtype, rest) = (attn_dtype(name, tensor.dtype())?, self.lock(name, tensor)?);
        geometry.check_readable(rest.len).map_err(wrap)?;
        Ok(Operand { address: rest.address, dtype, geometry })
    }

    /// A contiguous tensor of any shape.
    pub(crate) fn array(&mut self, role: Role, tensor: &'a Tensor) -> Result<Array> {
        let allowed: &[DType] = match role.element() {
            Element::F32 => &[DType::F32],
            Element::I32 => &[DType::U32, DType::I32],
            Element::U64 => &[DType::I64],
            Element::E8M0 | Element::U8 => &[DType::U8, DType::F8E8M0],
        };
        check_dtype(role.name(), tensor, allowed)?;
        self.contiguous(role.name(), tensor)
    }

    /// A tensor of `[batch, heads, queries, keys]`, or of blocks of those.
    pub(crate) fn mask(&mut self, name: &str, tensor: &'a Tensor) -> Result<MaskOperand> {
        let by_token = |values: &[usize]| match *values {
            [batch, heads, queries, keys] => Some([batch, queries, heads, keys]),
            _ => None,
        };
        let (shape, strides) =
            by_token(tensor.dims()).zip(by_token(tensor.stride())).ok_or_else(|| {
                invalid!("{name} is {:?}, and must be [batch, heads, queries, keys]", tensor.dims())
            })?;
        check_dtype(name, tensor, &[DType::U8])?;
        if strides[3] != 1 && shape[3] > 1 && tensor.elem_count() > 0 {
            return Err(invalid!("the keys of {name} must be contiguous; call `contiguous` on it"));
        }
        let geometry =
            Geometry::strided(shape, strides).map_err(|why| invalid!("{name}: {why}"))?;
        Ok(MaskOperand { address: self.strided(name, tensor)?, geometry })
    }

    /// One of a variant's `inputs`. The engine holds its type and rank against the variant's.
    pub(crate) fn input(&mut self, name: &str, tensor: &'a Tensor) -> Result<InputArray> {
        let name = format!("the input `{name}`");
        let element = match tensor.dtype() {
            DType::U8 => InputType::Bool,
            DType::U32 | DType::I32 => InputType::I32,
            DType::F32 => InputType::F32,
            DType::F16 => InputType::F16,
            DType::BF16 => InputType::Bf16,
            other => {
                return Err(invalid!(
                    "{name} is {other:?}, and must be U8, U32, I32, F32, F16 or BF16"
                ));
            }
        };
        let array =
            InputArray::new(element, tensor.dims()).map_err(|why| invalid!("{name}: {why}"))?;
        Ok(array.at(self.contiguous(&name, tensor)?.address))
    }

    /// The address of a tensor with any strides.
    pub(crate) fn strided(&mut self, name: &str, tensor: &'a Tensor) -> Result<u64> {
        let rest = self.lock(name, tensor)?;
        let reach = |(size, stride): (&usize, &usize)| (size - 1).saturating_mul(*stride);
        let last =
            || tensor.dims().iter().zip(tensor.stride()).map(reach).fold(0, usize::saturating_add);
        if tensor.elem_count() > 0 && last() >= rest.len {
            return Err(invalid!("{name} is {:?}, and reaches beyond its storage", tensor.dims()));
        }
        Ok(rest.address)
    }

    fn contiguous(&mut self, name: &str, tensor: &'a Tensor) -> Result<Array> {
        let (rest, len) = (self.lock(name, tensor)?, tensor.elem_count());
        if !tensor.is_contiguous() || rest.len < len {
            return Err(invalid!("{name} must be contiguous; call `contiguous` on it"));
        }
        Ok(Array { len, ..rest })
    }

    /// Gives the storage of `tensor`, from its first element on.
    fn lock(&mut self, name: &str, tensor: &'a Tensor) -> Result<Array> {
        let (storage, layout) = tensor.storage_and_layout();
        let (address, len) = match &*storage {
            Storage::Cuda(cuda) if cuda.device.same_device(self.device) => {
                // This makes the stream wait for whatever writes it on another.
                of_any!(&cuda.slice, |slice| (slice.device_ptr(&self.stream).0, slice.len()))
            }
            _ => {
                let place = tensor.device().location();
                return Err(invalid!(
                    "{name} is on another device ({place:?}) than the first tensor"
                ));
            }
        };
        self.locked.push(storage);
        let offset = layout.start_offset().min(len);
        let bytes = offset * tensor.dtype().size_in_bytes();
        Ok(Array { address: address + bytes as u64, len: len - offset })
    }
}

/// Marks each tensor as read up to here, so that other streams neither write nor free it sooner.
impl Drop for Inputs<'_> {
    fn drop(&mut self) {
        for storage in &self.locked {
            if let Storage::Cuda(cuda) = &**storage {
                of_any!(&cuda.slice, |slice| drop(slice.device_ptr(&self.stream)));
            }
        }
    }
}

/// New contiguous memory for a kernel to write.
pub(crate) struct Output {
    storage: CudaStorage,
    shape: Shape,
    address: u64,
}

impl Output {
    /// If `is_covered`, the kernel writes all of it; otherwise it starts as zeros.
    pub(crate) fn new(
        device: &CudaDevice,
        dims: &[usize],
        dtype: DType,
        is_covered: bool,
    ) -> Result<Self> {
        let shape = Shape::from(dims);
        let mut storage = match is_covered {
            // SAFETY: it becomes a tensor only after a kernel that fills it has been enqueued.
            true => unsafe { device.alloc_uninit(&shape, dtype) }?,
            false => device.zeros_impl(&shape, dtype)?,
        };
        let address = mark_written(&mut storage);
        Ok(Self { storage, shape, address })
    }

    pub(crate) fn operand(&self) -> Result<Operand> {
        let shape = with_batch(self.shape.dims()).unwrap_or_default();
        let geometry = Geometry::contiguous(shape, [0, 1, 2]).map_err(wrap)?;
        let dtype = attn_dtype("the output", self.storage.dtype())?;
        Ok(Operand { address: self.address, dtype, geometry })
    }

    pub(crate) fn array(&self) -> Array {
        Array { address: self.address, len: self.shape.elem_count() }
    }

    /// To be called once the kernel is enqueued.
    pub(crate) fn into_storage(mut self) -> (CudaStorage, Shape) {
        mark_written(&mut self.storage);
        (self.storage, self.shape)
    }

    /// Likewise. The tensor is outside autograd.
    pub(crate) fn into_tensor(self) -> Tensor {
        let (storage, shape) = self.into_storage();
        Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false)
    }
}

/// Makes other streams wait for what the device's has been given so far, and gives the address.
fn mark_written(storage: &mut CudaStorage) -> u64 {
    let stream = storage.device.cuda_stream();
    of_any!(&mut storage.slice, |slice| slice.device_ptr_mut(&stream).0)
}
