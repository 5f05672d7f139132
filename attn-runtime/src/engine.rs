//! A dispatch table loaded into one context.

use std::ffi::c_void;
use std::sync::Arc;

use attn_spec::params::ForwardParams;
use attn_spec::text::{list, quote};
use attn_spec::{Choice, Config, Dispatch, Family, Form, Kernel, Status, Table};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DriverError, result};
use cudarc::nvrtc::Ptx;

use crate::device::Device;
use crate::error::require;
use crate::request::Request;
use crate::{Error, ErrorKind, Result, tensor_map};

/// Validates calls and chooses their kernels for one device, without touching the driver.
#[derive(Debug)]
pub struct Selector {
    variant: String,
    device: Device,
    dispatch: Dispatch,
}

/// Everything that the driver needs for one launch.
#[derive(Debug)]
pub struct Launch<'a> {
    /// The kernel.
    pub choice: &'a Choice,
    /// The size of the grid.
    pub blocks: u32,
    /// The kernel's argument.
    pub params: ForwardParams,
}

impl Selector {
    /// Fails if nothing in `table` can run on `device`.
    pub fn new(table: &Table, device: Device) -> Result<Self> {
        let dispatch = Dispatch::new(table, device.sm, device.facts());
        if dispatch.choices().next().is_none() {
            return Err(Error::no_kernel(&dispatch.no_kernel(|_| true, |_, _| {})));
        }
        Ok(Self { variant: table.variant.clone(), device, dispatch })
    }

    /// The launch for `request`, or `None` if its output is empty. Success allocates nothing.
    pub fn select(&self, request: &Request) -> Result<Option<Launch<'_>>> {
        request.validate()?;
        let wanted = |config: &Config| request.applied_to(config) == *config;
        let describe = |kernel: &_, facts: &mut _| request.describe(kernel, facts);
        let Some(choice) = self.dispatch.select(wanted, describe) else {
            return Err(match self.dispatch.configs().any(wanted) {
                true => Error::no_kernel(&self.dispatch.no_kernel(wanted, describe)),
                false => self.not_listed(request),
            });
        };
        Ok(match request.blocks(&choice.kernel) {
            0 => None,
            blocks => Some(Launch {
                choice,
                blocks: self.grid(&choice.kernel, blocks as u32),
                params: request.params(&choice.kernel, &self.device),
            }),
        })
    }

    /// A wgmma kernel's blocks stay resident and share out the tiles.
    fn grid(&self, kernel: &Kernel, tiles: u32) -> u32 {
        match kernel.config.family {
            Family::Wgmma => tiles.min(self.device.multiprocessors * kernel.tile.resident_blocks),
            _ => tiles,
        }
    }

    #[cold]
    fn not_listed(&self, request: &Request) -> Error {
        let needed =
            self.dispatch.configs().next().map(|config| request.applied_to(config).essentials());
        let listed = list(self.dispatch.configs().map(|config| format!("({config})")));
        let message = format!(
            "the call needs {{ {} }}, and this kernel of {} has only {listed}; remedy: list it in \
             variants.yaml, and allow it in the annotation",
            needed.unwrap_or_default().to_yaml(),
            quote(&self.variant),
        );
        Error::new(ErrorKind::NotBuilt, message)
    }
}

/// A [`Selector`] with every kernel that it can choose loaded, so that no launch loads a module.
#[derive(Debug)]
pub struct Engine {
    context: Arc<CudaContext>,
    selector: Selector,
    functions: Vec<CudaFunction>,
}

impl Engine {
    /// Loads the kernels of `table` that suit the device. `image` gives an image by kernel name.
    pub fn load(
        context: &Arc<CudaContext>,
        table: &Table,
        image: impl Fn(&str, Form) -> Option<Vec<u8>>,
    ) -> Result<Self> {
        let selector = Selector::new(table, Device::of(context)?)?;
        let load = |choice: &Choice| {
            let name = choice.kernel.name();
            let mut bytes = image(&name, choice.form).ok_or_else(|| {
                Error::new(
                    ErrorKind::NotBuilt,
                    format!("the image of {name} is missing or damaged; rebuild"),
                )
            })?;
            // PTX is passed as a C string.
            bytes.extend((choice.form == Form::Ptx).then_some(0));
            load_function(context, bytes, &name, choice.kernel.tile.shared_bytes)
                .map_err(|status| Error::driver(&format!("loading {name}"), status))
        };
        let functions = selector.dispatch.choices().map(load).collect::<Result<_>>()?;
        warn_of_fallbacks(table, &selector.dispatch);
        Ok(Self { context: context.clone(), selector, functions })
    }

    /// The context that the kernels are loaded in.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    /// Enqueues `request` on `stream`, and gives the kernel that serves it, if one was needed.
    ///
    /// # Safety
    ///
    /// Each operand must be memory of this context that holds its geometry, and stays valid, with no
    /// conflicting use, until the kernel has finished.
    pub unsafe fn launch(&self, stream: &CudaStream, request: &Request) -> Result<Option<&Choice>> {
        require!(
            *stream.context() == self.context,
            "the stream belongs to another context (GPU {}) than the kernel (GPU {}); load it in each context",
            stream.context().ordinal(),
            self.context.ordinal()
        );
        let Some(Launch { choice, blocks, mut params }) = self.selector.select(request)? else {
            return Ok(None);
        };
        let tile = choice.kernel.tile;
        self.context.bind_to_thread()?;
        let mut maps = match choice.kernel.config.family {
            Family::Wgmma => {
                Some(tensor_map::encode_all(request, &tile, self.selector.device.driver)?)
            }
            _ => None,
        };
        // The driver reads as many as the kernel declares.
        let maps = maps.as_mut().map_or(std::ptr::null_mut(), std::ptr::from_mut);
        let arguments = &mut [(&raw mut params).cast::<c_void>(), maps.cast()];
        // SAFETY: the arguments have the layout that the kernel asserts, block and shared memory are
        // the tile's, the kernel stays within the operands' geometry, and the caller vouches for that.
        unsafe {
            result::launch_kernel(
                self.functions[choice.index].cu_function(),
                (blocks, 1, 1),
                (tile.threads, 1, 1),
                tile.shared_bytes,
                stream.cu_stream(),
                arguments,
            )
        }
        .map_err(|status| Error::driver(&format!("launching {}", choice.kernel.name()), status))?;
        Ok(Some(choice))
    }
}

fn load_function(
    context: &Arc<CudaContext>,
    image: Vec<u8>,
    name: &str,
    shared_bytes: u32,
) -> Result<CudaFunction, DriverError> {
    let function = context.load_module(Ptx::from_binary(image))?.load_function(name)?;
    function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
    Ok(function)
}

/// Precision never changes unannounced: every fallback that can be reached is logged.
fn warn_of_fallbacks(table: &Table, dispatch: &Dispatch) {
    for config in dispatch.configs() {
        let wanted = |other: &Config| other == config;
        let Some(first) = dispatch.select(wanted, |_, _| {}) else { continue };
        let cell = table
            .cells
            .iter()
            .find(|cell| cell.config == *config && cell.kernels().any(|k| *k == first.kernel));
        let Some(cell) = cell else { continue };
        let variant = quote(&table.variant);
        if first.fallback {
            let passed_over = dispatch.rejections(wanted, |_, _| {});
            let reason = match (cell.status(), passed_over.last()) {
                (Status::Built, Some(rejection)) => {
                    attn_spec::rules::Refusal::join(&rejection.refusals)
                }
                _ => cell.reason(),
            };
            log::warn!(
                "{variant} ({config}) falls back to {}: {reason}",
                cell.overrides(&first.kernel.config)
            );
        } else if let Some(standby) =
            cell.candidates.iter().find(|c| c.fallback && c.kernel().is_some())
        {
            for (condition, rule) in first.open_rules(|_, _| {}) {
                let refusal = rule.in_general();
                log::warn!(
                    "{variant} ({config}) falls back to {} where {condition}: {refusal}",
                    cell.overrides(&standby.config)
                );
            }
        }
    }
}
