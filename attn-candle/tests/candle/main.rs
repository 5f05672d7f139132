//! attn-candle against the real candle-core. These need a GPU, or `attn sim`; `cargo xtask test-candle`
//! runs them in the simulator.

mod annotated;
mod autograd;
mod flash;
mod harness;
