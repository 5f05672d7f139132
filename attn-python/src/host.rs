//! What is asked of Python: the functions and exceptions of `attn_kernels._host`.

use std::path::PathBuf;
use std::sync::OnceLock;

use attn_runtime::cudarc::driver::sys::CUstream;
use attn_runtime::request::Array;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

static HOST: OnceLock<Py<PyAny>> = OnceLock::new();

/// Takes `host` for the Python side.
#[pyfunction]
pub(crate) fn start(host: Py<PyAny>) {
    HOST.get_or_init(|| host);
}

pub(crate) fn get<'a, 'py>(py: Python<'py>) -> PyResult<&'a Bound<'py, PyAny>> {
    let host = HOST.get().ok_or_else(|| PyRuntimeError::new_err("import attn_kernels first"))?;
    Ok(host.bind(py))
}

/// The thread's current stream on GPU `ordinal`.
pub(crate) fn stream(py: Python, ordinal: usize) -> PyResult<CUstream> {
    Ok(get(py)?.call_method1(intern!(py, "stream"), (ordinal,))?.extract::<usize>()? as CUstream)
}

/// `len` bytes on the GPU and the current stream of `like`, with the tensor that owns them.
pub(crate) fn allocate<'py>(
    like: &Bound<'py, PyAny>,
    len: usize,
) -> PyResult<(Array, Bound<'py, PyAny>)> {
    let py = like.py();
    let owner = get(py)?.call_method1(intern!(py, "allocate"), (like, len))?;
    let address = owner.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((Array { address, len }, owner))
}

/// Whether `torch.use_deterministic_algorithms` is on.
pub(crate) fn must_be_deterministic(py: Python) -> PyResult<bool> {
    get(py)?.call_method0(intern!(py, "must_be_deterministic"))?.is_truthy()
}

/// The NVRTC that came with PyTorch, unless the user has named another or there is none.
pub(crate) fn nvrtc(py: Python) -> PyResult<Option<PathBuf>> {
    get(py)?.call_method0("nvrtc")?.extract()
}

/// Writes to the log, at the level that a method of `logging.Logger` is named for.
pub(crate) fn log(py: Python, level: &str, line: &str) -> PyResult<()> {
    get(py)?.getattr("logger")?.call_method1(level, ("%s", line)).map(drop)
}

/// Logs a warning, unless the same one has been logged before.
pub(crate) fn advise_once(py: Python, message: &str) -> PyResult<()> {
    get(py)?.call_method1("advise_once", (message,)).map(drop)
}

/// Issues a `FallbackWarning`, unless the same one has been issued before.
pub(crate) fn warn_once(py: Python, message: &str) -> PyResult<()> {
    get(py)?.call_method1("warn_once", (message,)).map(drop)
}
