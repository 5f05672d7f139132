//! The rule table. Nothing else in attn decides what is supported.
//!
//! Each rule carries examples on both sides. A test checks them, and that every condition has an
//! allowed example in which it alone fails. `{name}` in a text stands for that fact.

use std::sync::LazyLock;

use super::Condition::{
    ArchTooOld, ArchUnknown, DeviceCannotRun, Differ, DriverMajorTooOld, Exceeds, Lacks, NeedsJit,
    ToolkitLacks, ToolkitLacksTarget,
};
use super::{Condition, Quantity, Range, Rule};
use crate::{Capability, Key, Value};

/// One of attn's own rules, with its examples as `name=value` facts.
#[derive(Clone, Debug)]
pub struct BuiltIn {
    /// The rule.
    pub rule: Rule,
    /// Facts that it refuses.
    pub refused: Vec<String>,
    /// Facts just outside it.
    pub allowed: Vec<String>,
}

/// Every rule about attn's own kernels.
pub fn built_in() -> &'static [BuiltIn] {
    static TABLE: LazyLock<Vec<BuiltIn>> =
        LazyLock::new(|| [targets(), instructions(), kernels(), devices(), calls()].concat());
    &TABLE
}

/// Rules that need only the target and the toolkit. They skip a whole architecture.
fn targets() -> Vec<BuiltIn> {
    vec![
        rule("arch-too-old", [ArchTooOld])
            .because("{arch} is older than any GPU that attn has kernels for")
            .remedy("leave it out of the architecture list")
            .examples(["arch=7.2"], ["arch=7.5"]),
        rule("arch-unknown", [ArchUnknown])
            .because("this release of attn does not know {arch}")
            .remedy("serve it through PTX, by listing an earlier architecture with +PTX")
            .examples(["arch=13.0", "arch=10.7"], ["arch=12.1", "arch=7.2"]),
        rule("toolkit-lacks-target", [ToolkitLacksTarget])
            .because("{arch} needs CUDA {first_toolkit} or later, and the toolkit is {toolkit}")
            .remedy("use a newer toolkit; `attn toolkit install` fetches one")
            .examples(
                ["arch=8.0 toolkit=11.8", "arch=12.0 toolkit=12.6", "arch=12.0f toolkit=12.8"],
                ["arch=8.0 toolkit=12.0", "arch=12.0 toolkit=12.8", "arch=12.0f toolkit=12.9"],
            ),
    ]
}

/// Rules about instructions that a target or a toolkit does not have.
fn instructions() -> Vec<BuiltIn> {
    vec![
        rule("mma-needs-sm80", [is(Key::Family, "mma"), Lacks(Capability::Mma)])
            .because("the tensor-core kernels need sm_80 or later, and this is {arch}")
            .remedy("use an Ampere or later GPU, or limit the variant with `archs`")
            .examples(["family=mma arch=7.5"], ["family=mma arch=8.0", "family=portable arch=7.5"]),
        rule("wgmma-needs-sm90a", [is(Key::Family, "wgmma"), Lacks(Capability::Wgmma)])
            .because("wgmma exists only on sm_90a, and this is {arch}")
            .remedy("use `family: auto`, or add `otherwise: [{ family: mma }]`")
            .examples(
                ["family=wgmma arch=8.9", "family=wgmma arch=10.0a"],
                ["family=wgmma arch=9.0a", "family=mma arch=8.9"],
            ),
        rule("fp8-needs-sm89", [is(Key::Dtype, "e4m3"), Lacks(Capability::Fp8Mma)])
            .because("FP8 tensor cores need sm_89 or later, and this is {arch}")
            .remedy("use f16 or bf16 there, and limit this variant with `archs`")
            .examples(["dtype=e4m3 arch=8.7"], ["dtype=e4m3 arch=8.9", "dtype=f16 arch=8.7"]),
        rule("int8-fp8-needs-sm89", [is(Key::Quant, "int8_fp8"), Lacks(Capability::Fp8Mma)])
            .because("int8_fp8 needs the FP8 tensor cores of sm_89 or later, and this is {arch}")
            .remedy("add `otherwise: [{ quant: int8_f16, accum: fp32 }]`")
            .examples(
                ["quant=int8_fp8 arch=8.7"],
                ["quant=int8_fp8 arch=8.9", "quant=int8_f16 arch=8.7"],
            ),
        rule(
            "fp32-fp16-needs-cuda-12.8",
            [is(Key::Accum, "fp32+fp16"), ToolkitLacks(Capability::Fp8MmaIntoF16)],
        )
        .because("FP8 MMA into f16 needs CUDA 12.8 or later, and the toolkit is {toolkit}")
        .remedy("use a newer toolkit, or add `otherwise: [{ accum: fp32+fp32 }]`")
        .examples(
            ["accum=fp32+fp16 arch=8.9 toolkit=12.6"],
            ["accum=fp32+fp16 arch=8.9 toolkit=12.8", "accum=fp32+fp32 arch=8.9 toolkit=12.6"],
        ),
        rule("mxfp8-needs-sm120", [is(Key::Dtype, "mxfp8"), Lacks(Capability::BlockScaledMma)])
            .because("block-scaled MMA exists only on sm_120 and sm_121, and this is {arch}")
            .remedy("limit the variant with `archs: [sm_120]`")
            .examples(
                ["dtype=mxfp8 arch=10.0a"],
                ["dtype=mxfp8 arch=12.0f", "dtype=e4m3 arch=10.0a"],
            ),
    ]
}

/// Rules about options for which attn has no kernel.
fn kernels() -> Vec<BuiltIn> {
    let only = |key: Key, offered: &str, example: &str| {
        rule(&format!("no-kernel-for-{}", key.name().replace('_', "-")), [is_not(key, offered)])
            .because(&format!("attn has no kernel for `{key}: {{{key}}}`"))
            .remedy(&format!("set `{key}` to {}", offered.replace(' ', " or ")))
            .examples(
                [format!("{key}={example}")],
                offered.split(' ').map(|value| format!("{key}={value}")),
            )
    };
    let same_as_dtype = |key: Key| {
        rule(&format!("mixed-{}", key.name().replace('_', "-")), [Differ(key, Key::Dtype)])
            .because(&format!("attn has no kernel for `{key}: {{{key}}}` with `dtype: {{dtype}}`"))
            .remedy(&format!("leave `{key}` out, so that it follows `dtype`"))
            .examples([format!("dtype=f16 {key}=bf16")], [format!("dtype=f16 {key}=f16")])
    };
    let mut rules = vec![
        only(Key::Dtype, "f16 bf16", "f32"),
        same_as_dtype(Key::OutDtype),
        same_as_dtype(Key::KvDtype),
        only(Key::HeadDim, "64 128 256", "192/128"),
        only(Key::Quant, "none", "int8_f16"),
        only(Key::Accum, "fp32", "fp16"),
        only(Key::Mask, "none causal causal_top_left", "window"),
        only(Key::Layout, "dense", "varlen"),
        only(Key::Softmax, "vanilla", "learnable"),
        only(Key::Family, "auto mma wgmma", "portable"),
    ];
    let flags = [
        Key::Softcap,
        Key::Alibi,
        Key::Bias,
        Key::Dropout,
        Key::MaxLogit,
        Key::SplitKv,
        Key::Backward,
    ];
    rules.extend(flags.map(|key| only(key, "false", "true")));
    rules
}

/// Rules that are decided when a kernel is loaded.
fn devices() -> Vec<BuiltIn> {
    vec![
        rule("image-not-for-device", [DeviceCannotRun])
            .because("code for {arch} does not run on {device}")
            .remedy("add {device_number} to the architecture list, or an earlier architecture with +PTX")
            .examples(
                ["arch=8.9 device=8.6", "arch=10.0a device=10.3", "arch=9.0 device=12.0 has_ptx=0"],
                ["arch=8.6 device=8.9", "arch=10.0f device=10.3", "arch=9.0 device=12.0 has_ptx=1"],
            ),
        rule("driver-too-old", [DriverMajorTooOld])
            .because("the kernels were compiled with CUDA {toolkit}, and the driver supports only {driver}")
            .remedy("upgrade the driver to the toolkit's major version, or build with an older toolkit")
            .examples(["toolkit=13.0 driver=12.9"], ["toolkit=13.1 driver=13.0", "toolkit=12.8 driver=12.0"]),
        rule("driver-too-old-for-ptx", [NeedsJit, Exceeds(Quantity::Toolkit, Quantity::Driver)])
            .because("only PTX serves {device}, and a CUDA {driver} driver cannot compile PTX from CUDA {toolkit}")
            .remedy("add {device_number} to the architecture list, or upgrade the driver to the toolkit's version")
            .examples(
                ["arch=8.0 has_ptx=1 device=9.0 toolkit=12.8 driver=12.6"],
                ["arch=8.0 has_ptx=1 device=9.0 toolkit=12.8 driver=12.8", "arch=8.0 device=8.9 toolkit=12.8 driver=12.6"],
            ),
        rule("shared-memory", [Exceeds(Quantity::SharedBytes, Quantity::SharedLimit)])
            .because("the kernel needs {shared_bytes} B of shared memory, and the device offers {shared_limit} B")
            .remedy("add {device_number} to the architecture list, to get a tile that fits")
            .examples(["shared_bytes=101377 shared_limit=101376"], ["shared_bytes=101376 shared_limit=101376"]),
    ]
}

/// Rules that are decided for each call.
fn calls() -> Vec<BuiltIn> {
    // Positions are 32-bit, and a query's and a key's are added.
    let length = |quantity: Quantity| {
        let name = quantity.name();
        rule(&format!("{}-too-long", name.replace('_', "-")), [between(quantity, ">=1073741824")])
            .because(&format!("{name} is {{{name}}}, and the kernels count positions below 2^30"))
            .remedy("split the sequence")
            .examples([format!("{name}=1073741824")], [format!("{name}=1073741823")])
    };
    vec![
        rule("misaligned", [between(Quantity::Alignment, "<16")])
            .because("an address or a stride is a multiple of only {alignment} B, and the kernels move 16 B at a time")
            .remedy("start each tensor, and keep each of its strides, on a multiple of 16 B")
            .examples(["alignment=8"], ["alignment=16"]),
        rule("scale-not-positive", [between(Quantity::PositiveScale, "0")])
            .because("the kernels take a row's maximum before scaling, which needs a positive scale")
            .remedy("pass a positive scale, and negate or zero Q")
            .examples(["positive_scale=0"], ["positive_scale=1"]),
        rule("tma-overlapping-rows", [is(Key::Family, "wgmma"), Exceeds(Quantity::QkDim, Quantity::MinStride)])
            .because("a stride of {min_stride} elements makes rows overlap or repeat, which a TMA tensor map cannot express")
            .remedy("use `family: auto`, which takes the mma kernel for such a call")
            .examples(
                ["family=wgmma head_dim=64 min_stride=0", "family=wgmma head_dim=64 min_stride=56"],
                ["family=wgmma head_dim=64 min_stride=64", "family=mma head_dim=64 min_stride=0"],
            ),
        rule("tma-stride-too-large", [is(Key::Family, "wgmma"), between(Quantity::MaxStrideBytes, ">=1099511627776")])
            .because("a stride is {max_stride_bytes} B, and those of a TMA tensor map are below 2^40")
            .remedy("use `family: auto`, which takes the mma kernel for such a call")
            .examples(
                ["family=wgmma max_stride_bytes=1099511627776"],
                ["family=wgmma max_stride_bytes=1099511627760", "family=mma max_stride_bytes=1099511627776"],
            ),
        length(Quantity::QLen),
        length(Quantity::KvLen),
        rule("too-many-blocks", [between(Quantity::Blocks, ">=2147483648")])
            .because("the call needs {blocks} blocks, and a grid holds fewer than 2^31")
            .remedy("split the batch")
            .examples(["blocks=2147483648"], ["blocks=2147483647"]),
    ]
}

pub(crate) fn rule(id: &str, when: impl Into<Vec<Condition>>) -> BuiltIn {
    let rule =
        Rule { id: id.into(), when: when.into(), reason: String::new(), remedy: String::new() };
    BuiltIn { rule, refused: Vec::new(), allowed: Vec::new() }
}

impl BuiltIn {
    pub(crate) fn because(mut self, reason: &str) -> Self {
        self.rule.reason = reason.into();
        self
    }

    pub(crate) fn remedy(mut self, remedy: &str) -> Self {
        self.rule.remedy = remedy.into();
        self
    }

    pub(crate) fn examples(
        mut self,
        refused: impl IntoIterator<Item: Into<String>>,
        allowed: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        self.refused = refused.into_iter().map(Into::into).collect();
        self.allowed = allowed.into_iter().map(Into::into).collect();
        self
    }
}

fn values(key: Key, names: &str) -> Vec<Value> {
    names.split(' ').map(|name| key.parse(name).expect("the table spells values right")).collect()
}

pub(crate) fn is(key: Key, names: &str) -> Condition {
    Condition::Is(key, values(key, names))
}

fn is_not(key: Key, names: &str) -> Condition {
    Condition::IsNot(key, values(key, names))
}

pub(crate) fn between(quantity: Quantity, comparisons: &str) -> Condition {
    let ranges = Range::parse(quantity, comparisons).expect("the table spells comparisons right");
    Condition::Within(quantity, ranges)
}
