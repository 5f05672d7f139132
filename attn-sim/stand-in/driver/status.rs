//! `CUresult`.

use std::ffi::{CStr, c_char};

use super::pointer::Out;

macro_rules! statuses {
    ($($status:ident = $code:literal $name:literal $text:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Status {
            $($status = $code,)+
        }

        fn describe(code: u32) -> Result<[&'static CStr; 2], Status> {
            match code {
                0 => Ok([c"CUDA_SUCCESS", c"no error"]),
                $($code => Ok([$name, $text]),)+
                _ => Err(Status::InvalidValue),
            }
        }
    };
}

statuses! {
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE" c"invalid argument",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY" c"out of memory",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED" c"cuInit has not been called",
    NoDevice = 100 c"CUDA_ERROR_NO_DEVICE" c"there is no device",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE" c"invalid device ordinal",
    InvalidImage = 200 c"CUDA_ERROR_INVALID_IMAGE" c"the image is invalid",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT" c"invalid context",
    NoBinaryForGpu = 209 c"CUDA_ERROR_NO_BINARY_FOR_GPU" c"the image is not for this device",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX" c"the PTX cannot be compiled",
    UnsupportedPtxVersion = 222 c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION" c"the PTX is newer than the driver",
    FileNotFound = 301 c"CUDA_ERROR_FILE_NOT_FOUND" c"file not found",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE" c"invalid handle",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE" c"the resource is not in a state for this",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND" c"symbol not found",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS" c"a kernel made an illegal memory access",
    OutOfResources = 701 c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" c"the launch needs too many resources",
    LaunchTimeout = 702 c"CUDA_ERROR_LAUNCH_TIMEOUT" c"a kernel would never have finished",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS" c"a kernel made a misaligned access",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED" c"a kernel failed",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED" c"the simulator does not support this",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" c"this is not allowed during a capture",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED" c"an earlier error spoilt the capture",
    CaptureUnmatched = 903 c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED" c"the capture began on another stream",
    CaptureUnjoined = 904 c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED" c"the capture has a fork that was not joined",
    CaptureIsolation = 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION" c"a dependency would leave the capture",
    CaptureImplicit = 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" c"the legacy stream would depend on a capture",
    Unknown = 999 c"CUDA_ERROR_UNKNOWN" c"unknown error",
}

/// A status, with the explanation that a real driver would keep to itself.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) status: Status,
    pub(super) reason: Option<String>,
}

impl Status {
    pub(super) fn because(self, reason: impl Into<String>) -> Failure {
        Failure { status: self, reason: Some(reason.into()) }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self { status, reason: None }
    }
}

api! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) |_| name.set(describe(code)?[0].as_ptr());
    fn cuGetErrorString(code: u32, text: Out<*const c_char>) |_| text.set(describe(code)?[1].as_ptr());
}
