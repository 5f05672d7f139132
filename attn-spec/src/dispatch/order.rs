//! The order in which a cell's kernels are tried: as declared, except that native tensor-core kernels go
//! before emulated ones.

use crate::rules::Rule;
use crate::{Config, Family, Sm, Target};

/// Whether the matrix instructions of a kernel with `config` become a slower sequence on `device`.
pub(crate) fn is_emulated(config: &Config, device: Sm) -> bool {
    config.family.design().is_emulated(config, Target::plain(device))
}

/// The positions of `candidates`, in the order that `device` tries them. `built` gives the config of one that
/// has a kernel.
pub(crate) fn order_on<T>(
    device: Sm,
    candidates: &[T],
    built: impl Fn(&T) -> Option<&Config> + Copy,
) -> impl Iterator<Item = usize> {
    let emulated = move |config: &Config| is_emulated(config, device);
    let first = candidates.iter().position(|one| built(one).is_some_and(emulated));
    let rest = first.unwrap_or(candidates.len())..candidates.len();
    let is_native = move |&at: &usize| {
        built(&candidates[at]).is_some_and(|one| one.family != Family::Portable && !emulated(one))
    };
    (0..rest.start)
        .chain(rest.clone().filter(is_native))
        .chain(rest.filter(move |at| !is_native(at)))
}

pub(crate) const ID: &str = "native-before-emulated";

/// Why an emulated kernel is passed over. It has no conditions, since it depends on the other candidates.
pub(crate) fn gives_way() -> Rule {
    Rule::guard(
        ID.into(),
        Vec::new(),
        "FP8 mma.sync is emulated on this architecture, and the fallback runs natively".into(),
        "none is needed; to run the emulated kernel, leave that fallback out".into(),
    )
}
