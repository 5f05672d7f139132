//! With programs that only conda-forge has: a whole CUDA 12.4, and sccache.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

use support::{ATTN, Finish, ONE, Scratch, check_cases};

#[test]
fn cuda_12_4_builds_what_it_can_and_the_kernels_run_under_its_driver() {
    let nvcc = xtask::tools::conda("cuda-12.4", &["cuda-version=12.4", "cuda-nvcc-impl"])
        .unwrap()
        .join("nvcc");
    let scratch =
        Scratch::new(&std::fs::read_to_string(xtask::root().join("variants.yaml")).unwrap());
    scratch
        .attn("build --out out")
        .env("NVCC", &nvcc)
        .exits(0)
        .says("sm_120 is skipped: sm_120 needs CUDA 12.8");
    for gpu in ["l4", "h100"] {
        scratch
            .attn(&format!("sim --gpu {gpu} --driver 12.0 -- attn selftest --catalogue out"))
            .exits(0)
            .prints(" passed, 0 failed");
    }
    scratch
        .attn("sim --gpu rtx5090 -- attn selftest")
        .env("NVCC", &nvcc)
        .exits(1)
        .says("needs CUDA 12.8");
    check_cases(ATTN, &["--gpu", "l4"]).env("NVCC", &nvcc).exits(0);
}

#[test]
fn sccache_serves_a_second_machine_the_first_ones_cubins() {
    let sccache = xtask::tools::conda("sccache", &["sccache"]).unwrap().join("sccache");
    let farm = Scratch::new("");
    let server = [
        ("SCCACHE_DIR", farm.path("store")),
        ("SCCACHE_SERVER_UDS", farm.path("socket")),
        ("SCCACHE_IDLE_TIMEOUT", "60".into()),
    ];
    let cubins = [true, true, false].map(|uses_sccache| {
        let machine = Scratch::new(ONE);
        machine
            .attn_alone("build --out out")
            .envs(server.clone())
            .envs(uses_sccache.then_some(("RUSTC_WRAPPER", &sccache)))
            .exits(0)
            .says("1 compiled");
        std::fs::read(&machine.files("out", "cubin")[0]).unwrap()
    });
    let stats = farm
        .command(&sccache)
        .args(["--show-stats", "--stats-format=json"])
        .envs(server.clone())
        .exits(0)
        .json();
    farm.command(&sccache).arg("--stop-server").envs(server).exits(0);
    assert!(
        stats["stats"]["cache_hits"]["counts"]["CUBIN"] == 1
            && stats["stats"]["cache_misses"]["counts"]["CUBIN"] == 1,
        "{stats}"
    );
    assert!(cubins[0] == cubins[1] && cubins[0] == cubins[2]);
}
