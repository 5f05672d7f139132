//! Reading variants.yaml, and what depends on NVIDIA's tools.

mod assemblers;
mod headers;
mod yaml;
