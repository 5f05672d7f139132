//! What the host and a compiled kernel have agreed on.

pub(crate) mod first;

use serde::{Deserialize, Serialize};

/// How a catalogue's kernels are launched.
///
/// Each part is a digest of what the host hands the driver in a fixed set of calls. A test in
/// `attn-runtime` works them out, so the interface cannot change without its record.
///
/// ```
/// use attn_spec::Interface;
///
/// assert_eq!(Interface::current().number, Interface::CURRENT);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// What the rules know it by.
    pub number: u32,
    /// The parameter structs, and what is put in them.
    pub parameters: String,
    /// Where things lie in the workspace.
    pub workspace: String,
    /// The axes, strides and boxes of the tensor maps.
    pub tensor_maps: String,
    /// The entry points that are launched, their order and grids, and the numbering of tiles.
    pub schedule: String,
}

impl Interface {
    /// The number of [`Self::current`]. It rises with the first change after each release.
    pub const CURRENT: u32 = 2;

    /// That of the kernels which this release compiles.
    pub fn current() -> Self {
        Self {
            number: Self::CURRENT,
            parameters: "175ddd21665f2d10".into(),
            workspace: "ed152e8aa4d3d5ce".into(),
            tensor_maps: "624111fa04900930".into(),
            schedule: "915677624f368361".into(),
        }
    }
}
