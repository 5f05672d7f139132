//! The `attn` command, as a user runs it.

#![cfg(unix)]

mod bias_gradient;
mod build;
mod bundle;
mod doctor;
mod embedding;
mod environment;
mod explain;
mod fastest;
mod gradients;
mod hopper;
mod isolation;
mod kv_cache;
mod large_files;
mod manifests;
mod masks;
mod missing_page;
mod mma_tiles;
mod modes;
mod nvfp4;
mod nvrtc;
mod padding;
mod plan;
mod planted;
mod promises;
mod ranges;
mod rates;
mod run;
mod selftest;
mod signals;
mod substitutes;
#[path = "../support/mod.rs"]
mod support;
mod tcgen05;
#[path = "../support/tensors.rs"]
mod tensors;
mod tune;
mod tuning_file;
mod unproved;
mod wide;
mod workloads;
