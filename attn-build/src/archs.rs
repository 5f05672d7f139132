//! Where the architecture list comes from.

use std::ffi::c_int;

use attn_spec::{Arch, ArchList, Sm, Target};

use crate::files::variable;
use crate::{Error, Result};

/// The variables that can hold the list; the first that is set and not empty wins.
pub const VARIABLES: &[&str] =
    &["ATTN_CUDA_ARCH_LIST", "TORCH_CUDA_ARCH_LIST", "CUDA_COMPUTE_CAP", "CUDAARCHS"];

/// The list to build for, and the name of its source: `flag`, else the environment, else the file's.
pub fn choose(flag: Option<&str>, in_file: &ArchList) -> Result<(ArchList, &'static str)> {
    let in_environment = (VARIABLES.iter())
        .filter_map(|&name| Some((name, variable(name)?.to_string_lossy().into_owned())));
    let sources = (flag.map(|text| ("--archs", text.to_owned())).into_iter().chain(in_environment))
        .map(|(source, text)| (source, text.parse::<ArchList>()))
        .chain([("`archs`", Ok(in_file.clone()))]);
    for (source, list) in sources {
        let mut list = list.map_err(|error| Error::Input(format!("{source}: {error}")))?;
        if list.native {
            let devices = present_gpus().map_err(|why| {
                Error::Failed(format!(
                    "{source} says `native`, but no GPU was found ({why}); name the architectures, like 8.9"
                ))
            })?;
            list.named.extend(
                devices.into_iter().map(|sm| Arch { target: Target::plain(sm), ptx: false }),
            );
        }
        if !list.is_empty() {
            return Ok((list, source));
        }
    }
    Err(Error::Input(
        "no architectures are chosen; add `archs: [sm_89]` to the file, or set TORCH_CUDA_ARCH_LIST".into(),
    ))
}

/// Asks the driver. A build script cannot use cudarc, which may be set to link against libcuda.
fn present_gpus() -> std::result::Result<Vec<Sm>, String> {
    const MAJOR: c_int = 75;
    const MINOR: c_int = 76;
    let check =
        |status: c_int| if status == 0 { Ok(()) } else { Err(format!("CUDA error {status}")) };
    let text = |error: libloading::Error| error.to_string();
    // SAFETY: the library is the CUDA driver, each symbol has the signature that cuda.h gives it, and
    // every pointer passed is to a live `c_int`.
    unsafe {
        let library =
            libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" });
        // The driver starts threads of its own, so it must not be unloaded.
        let library = Box::leak(Box::new(library.map_err(|_| "there is no driver")?));
        let init = library.get::<extern "C" fn(u32) -> c_int>(b"cuInit").map_err(text)?;
        let count =
            library.get::<extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount").map_err(text)?;
        let attribute = library
            .get::<extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(b"cuDeviceGetAttribute")
            .map_err(text)?;
        let mut devices = 0;
        check(init(0))?;
        check(count(&mut devices))?;
        if devices == 0 {
            return Err("the driver sees none".into());
        }
        let capability = |device| {
            let (mut major, mut minor) = (0, 0);
            check(attribute(&mut major, MAJOR, device))?;
            check(attribute(&mut minor, MINOR, device))?;
            Ok(Sm((major * 10 + minor) as u16))
        };
        (0..devices).map(capability).collect()
    }
}
