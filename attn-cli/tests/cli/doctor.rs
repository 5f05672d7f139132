use std::process::Command;

use crate::support::{Finish, ONE, Scratch, nvcc};

#[test]
fn a_sound_machine_passes_and_one_that_cannot_be_served_does_not() {
    let scratch = Scratch::new(ONE);
    scratch
        .attn("sim --gpu l4 --driver 99.0 -- attn doctor")
        .exits(0)
        .prints("nvcc accepts")
        .prints("l4 (simulated), sm_89");
    scratch
        .attn("sim --gpu l4,h100 --driver 99.0 -- attn doctor")
        .exits(1)
        .prints("`one` was not built for sm_90");
    scratch
        .attn("sim --gpu l4 --driver 11.8 -- attn doctor")
        .exits(1)
        .prints("the driver supports only 11.8");
    scratch.attn("doctor").env("NVCC", "/nowhere/nvcc").exits(1).prints("attn toolkit install");
}

#[test]
fn a_host_compiler_that_is_too_new_gets_one_message_with_a_remedy() {
    let scratch = Scratch::new(&ONE.replace("64", "[64, 128]"));
    let future = scratch.script("g++", "exec c++ -U__GNUC__ -D__GNUC__=99 \"$@\"");
    scratch
        .attn("doctor")
        .env("CXX", &future)
        .exits(1)
        .prints("the host compiler is too new")
        .prints("NVCC_CCBIN");
    let done = scratch
        .attn_alone("build --out out")
        .env("NVCC_CCBIN", &future)
        .exits(1)
        .says("the host compiler is too new");
    assert_eq!((done.err.lines().count(), scratch.path("out").exists()), (1, false));
}

#[test]
fn the_toolkits_stub_driver_is_pointed_out() {
    let scratch = Scratch::new(ONE);
    // NVIDIA's stub answers every call with CUDA_ERROR_STUB_LIBRARY.
    let source = scratch.write("stubs/stub.cc", "extern \"C\" int cuInit(unsigned) { return 34; }");
    Command::new("c++")
        .args(["-shared", "-fPIC"])
        .arg(source)
        .arg("-o")
        .arg(scratch.path("stubs/libcuda.so"))
        .exits(0);
    scratch
        .attn("doctor")
        .env("LD_LIBRARY_PATH", scratch.path("stubs"))
        .exits(1)
        .prints("the toolkit's stub")
        .prints("stubs/libcuda.so");
}

#[test]
fn a_toolkit_newer_than_any_known_builds_and_cudarc_is_mentioned() {
    let scratch = Scratch::new(ONE);
    let future = scratch.fake_nvcc("nvcc", "14.2", &format!("exec '{}' \"$@\"", nvcc().display()));
    scratch
        .attn_alone("build --out out")
        .env("NVCC", &future)
        .exits(0)
        .says("1 compiled with CUDA 14.2");
    scratch
        .attn("sim --gpu l4 --driver 14.2 -- attn doctor")
        .env("NVCC", &future)
        .env_remove("CUDARC_CUDA_VERSION")
        .exits(0)
        .prints("CUDARC_CUDA_VERSION");
}
