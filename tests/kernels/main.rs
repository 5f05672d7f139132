//! The kernels as a user calls them, in the simulator.

mod addressing;
mod dispatch;
mod harness;
mod hopper;
mod numbers;
mod properties;
mod work;
