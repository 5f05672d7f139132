//! `attn_kernels._native`: from PyTorch's tensors to attn's untyped requests.
//!
//! It does not link to libtorch. It reads a tensor through the Python methods that every version has, and asks
//! the Python side ([`host`]) for streams and memory.

mod cache;
mod call;
mod compiler;
mod engines;
mod error;
mod gpu;
mod host;
mod merge;
mod route;
mod tensor;
mod wording;

use pyo3::prelude::*;

// Locks here are never held while Python runs, but no build without the GIL has been tried.
#[pymodule(gil_used = true)]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::cache::{append, copy};
    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::gpu::precompile;
    #[pymodule_export]
    use crate::host::start;
    #[pymodule_export]
    use crate::merge::{merge, merge_backward};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `attn` command, and gives its exit status. `this_program` starts the same command again.
    #[pyfunction]
    fn command(
        py: Python,
        arguments: Vec<OsString>,
        this_program: Vec<OsString>,
        default_variants: PathBuf,
    ) -> u8 {
        let embedding = attn_cli::Embedding {
            name: "python -m attn_kernels",
            this_program,
            default_variants: Some(default_variants),
        };
        py.detach(|| attn_cli::run(arguments, embedding))
    }
}
