//! The kernels as a user calls them, in the simulator.

mod addressing;
mod cache;
mod cache_model;
mod contexts;
mod dispatch;
mod dropout;
mod dynamic;
mod harness;
mod hopper;
mod masks;
mod merge_backward;
mod numbers;
mod options;
mod packed;
mod properties;
mod quantised;
mod serving;
mod splits;
mod traffic;
mod training;
mod work;
