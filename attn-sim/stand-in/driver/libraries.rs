//! As much of cuBLAS and cuRAND as a framework needs to start. The real ones cannot run on a stand-in
//! driver. Their handles can be made and set up, and anything that would compute fails.

use super::pointer::Out;
use super::records;

const CUBLAS_NOT_SUPPORTED: u32 = 15;
const CURAND_ARCH_MISMATCH: u32 = 204;

/// Exports functions that ignore their arguments, as the C calling convention allows.
macro_rules! ignoring_arguments {
    ($($($name:ident)+ => |$called:pat_param| $status:expr;)+) => {$($(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case)]
        extern "C" fn $name() -> u32 {
            let $called = stringify!($name);
            $status
        }
    )+)+};
}

fn refuse(name: &str, status: u32) -> u32 {
    records::tell(format_args!("{name} is not simulated; do this step on the CPU"));
    status
}

api! {
    fn cublasCreate_v2 | curandCreateGenerator(handle: Out<usize>) |driver| handle.set(driver.new_handle());
}

ignoring_arguments! {
    cublasDestroy_v2 cublasSetStream_v2 cublasSetMathMode cublasSetPointerMode_v2 cublasSetWorkspace_v2
    curandDestroyGenerator curandSetStream curandSetPseudoRandomGeneratorSeed curandSetGeneratorOffset => |_| 0;

    cublasGemmEx cublasGemmStridedBatchedEx cublasHgemm cublasHgemmStridedBatched cublasSgemm_v2
    cublasSgemmStridedBatched cublasDgemm_v2 cublasDgemmStridedBatched cublasSgemv_v2 cublasDgemv_v2
    => |name| refuse(name, CUBLAS_NOT_SUPPORTED);

    curandGenerate curandGenerateUniform curandGenerateUniformDouble curandGenerateNormal
    curandGenerateNormalDouble curandGenerateLogNormal curandGenerateLogNormalDouble
    => |name| refuse(name, CURAND_ARCH_MISMATCH);
}
