//! The rule table, which decides what is supported. What concerns one family alone comes into it from that
//! family's module: its offers, and its rules about targets and calls.
//!
//! Each rule carries examples on both sides. A test checks them, and that every condition has an
//! allowed example in which it alone fails. `{name}` in a text stands for that fact.

use std::sync::LazyLock;

use super::Condition::{
    ArchTooOld, ArchUnknown, DeviceCannotRun, Differ, DriverMajorTooOld, Exceeds, Lacks, NeedsJit,
    OnArch, ToolkitLacks, ToolkitLacksTarget,
};
use super::Quantity;
use super::notation::{BuiltIn, between, is, is_not, other_than, rule};
use super::offer::refuse_the_rest;
use crate::family::WIDE_HEAD_DIMS;
use crate::{Capability, Family, Interface, Key, Sm};

/// Every rule about attn's own kernels.
pub fn built_in() -> &'static [BuiltIn] {
    static TABLE: LazyLock<Vec<BuiltIn>> = LazyLock::new(|| {
        let topics = [
            ("Architectures and toolkits", targets()),
            ("Architectures and toolkits", of_each_family(|family| family.design().target_rules())),
            ("Architectures and toolkits", instructions()),
            ("Dtypes and accumulators", types()),
            ("FP4", nvfp4()),
            ("Head dims", head_dims()),
            ("What a family does not offer", families()),
            ("Options that do not go together", options()),
            ("Options that need another", prerequisites()),
            ("Devices and drivers", devices()),
            ("Calls", calls()),
            ("Catalogues of earlier releases", stored_kernels()),
        ];
        let under = |(topic, rules): (_, Vec<_>)| {
            rules.into_iter().map(move |entry| BuiltIn { topic, ..entry })
        };
        topics.into_iter().flat_map(under).collect()
    });
    &TABLE
}

/// Not refusals: a kernel that one of these applies to is passed over only if a later one, which is
/// no fallback, can serve the call.
pub fn preferences() -> &'static [BuiltIn] {
    static TABLE: LazyLock<[BuiltIn; 1]> = LazyLock::new(|| {
        let when = [
            is(Key::Family, "wgmma"),
            is(Key::KvDtype, "f16 bf16"),
            is(Key::Quant, "none"),
            is(Key::Layout, "dense"),
            is(Key::SplitKv, "false"),
            between(Quantity::WidestDim, "<=256"),
            between(Quantity::Group, ">=2"),
            between(Quantity::QLen, "<=16"),
            between(Quantity::KvLen, ">=256"),
        ];
        [rule("decoding-prefers-mma", when)
            .because("with few queries the time goes on reading K and V, and the mma kernel reads them once for all {group} heads that share them")
            .explained("with few queries the time goes on reading K and V, and the mma kernel reads them once for a whole GQA group")
            .remedy("none is needed; `family: wgmma` overrides this", "family=auto")
            .around(
                "family=wgmma kv_dtype=f16 quant=none layout=dense split_kv=false head_dim=256 group=2 q_len=16 kv_len=256",
                "family=mma kv_dtype=e4m3 quant=int8_fp8 layout=paged split_kv=true head_dim=512 group=1 q_len=17 kv_len=255",
            )]
    });
    &*TABLE
}

/// Rules that need only the target and the toolkit. They skip a whole architecture.
fn targets() -> Vec<BuiltIn> {
    vec![
        rule("arch-too-old", [ArchTooOld])
            .because("{arch} is older than any GPU that attn has kernels for")
            .explained("attn has no kernels for GPUs before Turing")
            .remedy("leave it out of the architecture list", "arch=8.0")
            .examples(["arch=7.2"], ["arch=7.5"]),
        rule("arch-unknown", [ArchUnknown])
            .because("this release of attn does not know {arch}")
            .explained("attn must know a GPU's instructions and its shared memory to choose a kernel for it")
            .remedy(
                "serve it through PTX, by listing an earlier architecture with +PTX",
                "arch=8.0 has_ptx=1",
            )
            .examples(["arch=13.0", "arch=10.7"], ["arch=12.1", "arch=7.2"]),
        rule("toolkit-lacks-target", [ToolkitLacksTarget])
            .because("{arch} needs CUDA {first_toolkit} or later, and the toolkit is {toolkit}")
            .explained("a toolkit cannot compile for a target that came after it")
            .remedy(NEWER_TOOLKIT, "toolkit=13.0")
            .examples(
                ["arch=8.0 toolkit=11.8", "arch=12.0 toolkit=12.6", "arch=12.0f toolkit=12.8"],
                ["arch=8.0 toolkit=12.0", "arch=12.0 toolkit=12.8", "arch=12.0f toolkit=12.9"],
            ),
    ]
}

const NEWER_TOOLKIT: &str = "use a newer toolkit (`attn toolkit install` fetches nvcc, and a PyTorch built for a \
                             newer CUDA brings its NVRTC)";

/// Rules about instructions that a target or a toolkit does not have.
fn instructions() -> Vec<BuiltIn> {
    vec![
        rule("fp8-needs-sm89", [is(Key::Dtype, "e4m3"), Lacks(Capability::Fp8Mma)])
            .because("FP8 tensor cores need sm_89 or later, and this is {arch}")
            .explained("FP8 tensor cores came with Ada")
            .remedy(
                "use f16 or bf16 there, and limit this variant with `archs`",
                "dtype=f16 | dtype=bf16",
            )
            .examples(["dtype=e4m3 arch=8.7"], ["dtype=e4m3 arch=8.9", "dtype=f16 arch=8.7"]),
        rule("fp8-needs-cuda-12.4", [is(Key::Dtype, "e4m3"), ToolkitLacks(Capability::Fp8Mma)])
            .because("FP8 MMA needs CUDA 12.4 or later, and the toolkit is {toolkit}")
            .explained("ptxas assembles the FP8 `mma.sync` from CUDA 12.4 on")
            .remedy(NEWER_TOOLKIT, "toolkit=13.0")
            .around("dtype=e4m3 arch=8.9 toolkit=12.3", "dtype=f16 toolkit=12.4"),
        rule(
            "int8-fp8-needs-cuda-12.4",
            [is(Key::Quant, "int8_fp8"), ToolkitLacks(Capability::Fp8Mma)],
        )
        .because("FP8 MMA needs CUDA 12.4 or later, and the toolkit is {toolkit}")
        .explained("ptxas assembles the FP8 `mma.sync` from CUDA 12.4 on")
        .remedy("use a newer toolkit", "toolkit=13.0")
        .remedy("add `otherwise: [{ quant: int8_f16, accum: fp32 }]`", "quant=int8_f16 accum=fp32")
        .around("quant=int8_fp8 arch=8.9 toolkit=12.3", "quant=int8_f16 toolkit=12.4"),
        rule("int8-fp8-needs-sm89", [is(Key::Quant, "int8_fp8"), Lacks(Capability::Fp8Mma)])
            .because("int8_fp8 needs the FP8 tensor cores of sm_89 or later, and this is {arch}")
            .explained("it multiplies P and V on FP8 tensor cores, which came with Ada")
            .remedy(
                "add `otherwise: [{ quant: int8_f16, accum: fp32 }]`",
                "quant=int8_f16 accum=fp32",
            )
            .examples(
                ["quant=int8_fp8 arch=8.7"],
                ["quant=int8_fp8 arch=8.9", "quant=int8_f16 arch=8.7"],
            ),
        rule(
            "fp32-fp16-needs-cuda-12.8",
            [is(Key::Accum, "fp32+fp16"), ToolkitLacks(Capability::Fp8MmaIntoF16)],
        )
        .because("FP8 MMA into f16 needs CUDA 12.8 or later, and the toolkit is {toolkit}")
        .explained("ptxas assembles the FP8 `mma.sync` with an f16 accumulator from CUDA 12.8 on")
        .remedy("use a newer toolkit", "toolkit=13.0")
        .remedy("add `otherwise: [{ accum: fp32+fp32 }]`", "accum=fp32+fp32")
        .examples(
            ["accum=fp32+fp16 arch=8.9 toolkit=12.6"],
            ["accum=fp32+fp16 arch=8.9 toolkit=12.8", "accum=fp32+fp32 arch=8.9 toolkit=12.6"],
        ),
        rule(
            "mxfp8-needs-sm120",
            [
                is(Key::Dtype, "mxfp8"),
                is_not(Key::Family, "tcgen05"),
                Lacks(Capability::BlockScaledMma),
            ],
        )
        .because("block-scaled MMA exists only on sm_120 and sm_121, and as tcgen05 on sm_100 to sm_110; this is {family} on {arch}")
        .explained(
            "only sm_120 and sm_121 have an `mma.sync` that applies a scale to each block of 32",
        )
        .remedy("limit the variant with `archs: [sm_100, sm_103, sm_110, sm_120, sm_121]`, and leave `family` at `auto`", "arch=12.0f")
        .examples(
            ["dtype=mxfp8 family=mma arch=10.0a"],
            [
                "dtype=mxfp8 family=mma arch=12.0f",
                "dtype=e4m3 family=mma arch=10.0a",
                "dtype=mxfp8 family=tcgen05 arch=10.0a",
            ],
        ),
    ]
}

/// Rules about `quant: nvfp4`.
fn nvfp4() -> Vec<BuiltIn> {
    use Key::{Accum, Alibi, Backward, Bias, Dropout, HeadDim, Layout, Quant, Score, Softcap};
    let fp4 = || is(Quant, "nvfp4");
    let without = |key: Key, [value, other]: [&str; 2], why: &str| {
        rule(&format!("nvfp4-with-{key}"), [fp4(), is(key, value)])
            .because(&format!("`quant: nvfp4` cannot go with `{key}: {value}`: {why}"))
            .explained(why)
            .remedy("leave `quant` out", "quant=none")
            .around(&format!("quant=nvfp4 {key}={value}"), &format!("quant=none {key}={other}"))
    };
    let on = ["true", "false"];
    let shifted =
        "smoothing shifts the scores of each row, so the kernel does not have their real values";
    let not_added = "attn has no 4-bit kernel that adds to its scores";
    vec![
        rule("nvfp4-needs-sm120", [fp4(), Lacks(Capability::BlockScaledMma)])
            .because(
                "`quant: nvfp4` needs the FP4 `mma.sync` of sm_120 or sm_121, and this is {arch}",
            )
            .explained("only sm_120 and sm_121 have an `mma.sync` on FP4, from CUDA 12.8 on")
            .remedy("add `otherwise: [{ quant: int8_f16 }]`", "quant=int8_f16")
            .remedy("limit the variant with `archs: [sm_120, sm_121]`", "arch=12.0f")
            .examples(
                ["quant=nvfp4 arch=10.0a"],
                ["quant=nvfp4 arch=12.0f", "quant=int8_f16 arch=10.0a"],
            ),
        rule("nvfp4-head-dim", [fp4(), is_not(HeadDim, "64 128")])
            .because("`quant: nvfp4` takes the head dims 64 and 128, and this is {head_dim}")
            .explained(
                "an FP4 MMA sums over 64 channels, and attn has kernels for one and two of those",
            )
            .remedy("pad narrower heads with zeros", "pad_to=64 | pad_to=128")
            .remedy("add `otherwise: [{ quant: none }]`", "quant=none")
            .around("quant=nvfp4 head_dim=96", "quant=int8_f16 head_dim=128"),
        rule("accum-for-nvfp4", [fp4(), is_not(Accum, "fp32")])
            .because("`accum: {accum}` does not go with `quant: nvfp4`")
            .explained("the FP4 MMA sums only in f32")
            .remedy("set `accum` to fp32", "accum=fp32")
            .around("quant=nvfp4 accum=fp16", "quant=none accum=fp32"),
        without(Softcap, on, shifted),
        without(Score, on, shifted),
        without(Alibi, on, not_added),
        without(Bias, on, not_added),
        without(Layout, ["paged", "dense"], "every call would quantise the whole cache"),
        without(Dropout, on, "dropout is for training, and 4-bit kernels have no backward pass"),
        without(Backward, on, "rounding to 4 bits has no gradient"),
    ]
}

/// Rules about dtypes, quantisation and accumulation.
fn types() -> Vec<BuiltIn> {
    use Key::{Accum, Dtype, KvDtype, OutDtype, Quant};
    let pairing = |quant: &str, offered: &str, other: &str| {
        rule(
            &format!("accum-for-{}", quant.replace('_', "-")),
            [is(Quant, quant), is_not(Accum, offered)],
        )
        .because(&format!("`accum: {{accum}}` does not go with `quant: {quant}`"))
        .explained("the accumulator must be one that the operands of P V have: `fp16` and `fp16+fp32` are for 16-bit operands, and `fp32+fp32` and `fp32+fp16` for those of `int8_fp8`")
        .remedy(
            &format!("set `accum` to {}", offered.replace(' ', " or ")),
            &format!("accum={}", offered.replace(' ', " | accum=")),
        )
        .around(
            &format!("quant={quant} accum={other}"),
            &format!("quant={} accum=fp32", if quant == "none" { "int8_f16" } else { "none" }),
        )
    };
    vec![
        rule("mixed-out-dtype", [is(Dtype, "f16 bf16 f32"), Differ(OutDtype, Dtype)])
            .because("attn has no kernel for `out_dtype: {out_dtype}` with `dtype: {dtype}`")
            .explained("only kernels with FP8 queries convert their output to another dtype")
            .remedy("leave `out_dtype` out, so that it follows `dtype`", "out_dtype={dtype}")
            .examples(
                ["dtype=f16 out_dtype=bf16"],
                ["dtype=f16 out_dtype=f16", "dtype=e4m3 out_dtype=bf16"],
            ),
        rule("fp8-out-dtype", [is(Dtype, "e4m3 mxfp8"), is_not(OutDtype, "f16 bf16 e4m3")])
            .because("an FP8 kernel cannot write {out_dtype}")
            .explained("attn has no FP8 kernel that writes f32")
            .remedy(
                "set `out_dtype` to f16, bf16 or e4m3",
                "out_dtype=f16 | out_dtype=bf16 | out_dtype=e4m3",
            )
            .around("dtype=e4m3 out_dtype=f32", "dtype=f32 out_dtype=bf16"),
        rule("mixed-kv-dtype", [Differ(KvDtype, Dtype), is_not(KvDtype, "e4m3")])
            .because("attn has no kernel for `kv_dtype: {kv_dtype}` with `dtype: {dtype}`")
            .explained("an MMA takes both operands in one dtype, and the only KV cache that a kernel converts is e4m3")
            .remedy("leave `kv_dtype` out, so that it follows `dtype`", "kv_dtype={dtype}")
            .remedy("set it to e4m3", "kv_dtype=e4m3")
            .around("dtype=f16 kv_dtype=bf16", "kv_dtype=f16 kv_dtype=e4m3"),
        rule("fp8-cache-dtype", [is(KvDtype, "e4m3"), is(Dtype, "f32 mxfp8")])
            .because("e4m3 keys and values cannot go with {dtype} queries")
            .explained("an e4m3 KV cache is converted to f16 or bf16, or multiplied as it is by e4m3 queries")
            .remedy("set `dtype` to f16, bf16 or e4m3", "dtype=f16 | dtype=bf16 | dtype=e4m3")
            .remedy("leave `kv_dtype` out", "kv_dtype={dtype}")
            .around("dtype=f32 kv_dtype=e4m3", "dtype=f16 kv_dtype=f32"),
        rule("quant-needs-16-bit-input", [is_not(Quant, "none"), is_not(KvDtype, "f16 bf16")])
            .because("`quant: {quant}` starts from f16 or bf16, and the keys are {kv_dtype}")
            .explained("the kernels that quantise Q, K and V read 16-bit tensors")
            .remedy("leave `quant` out", "quant=none")
            .remedy("give f16 or bf16", "dtype=f16 kv_dtype=f16 | dtype=bf16 kv_dtype=bf16")
            .around("quant=int8_f16 kv_dtype=e4m3", "quant=none kv_dtype=f16"),
        pairing("none", "fp32 fp16 fp16+fp32", "fp32+fp32"),
        pairing("int8_f16", "fp32 fp16 fp16+fp32", "fp32+fp16"),
        pairing("int8_fp8", "fp32 fp32+fp32 fp32+fp16", "fp16"),
        rule(
            "f16-sums-need-f16",
            [is(Quant, "none"), is(Accum, "fp16 fp16+fp32"), is_not(KvDtype, "f16")],
        )
        .because("tensor cores sum into f16 only from f16, and the values are {kv_dtype}")
        .explained("tensor cores have no f16 accumulator for bf16, and attn has none for an FP8 KV cache")
        .remedy("set `accum` to fp32", "accum=fp32")
        .remedy_unless_circular("`dtype` to f16", "dtype=f16")
        .around("quant=none accum=fp16 kv_dtype=bf16", "quant=int8_f16 accum=fp32 kv_dtype=f16"),
    ]
}

/// Rules about the head dims that tensor cores take.
fn head_dims() -> Vec<BuiltIn> {
    use Key::{Backward, Dtype, Family, HeadDim, KvDtype, Quant};
    use Quantity::{DimFactor, WidestDim};
    let on_tensor_cores = || is_not(Family, "portable");
    vec![
        rule("head-dim-not-multiple-of-8", [on_tensor_cores(), between(DimFactor, "<8")])
            .because("tensor-core kernels need a head dim that is a multiple of 8, and this is {head_dim}")
            .explained("tensor-core kernels load 16 bytes at a time, which is 8 elements of 16 bits")
            .remedy("pad the heads with zeros", "pad_to_multiple_of=8")
            .remedy("use `family: portable`, which is slow", "family=portable")
            .around("family=mma head_dim=100", "family=portable head_dim=104"),
        rule("head-dim-too-wide", [on_tensor_cores(), between(WidestDim, ">256"), is_not(HeadDim, WIDE_HEAD_DIMS)])
            .because("above 256, tensor-core kernels take only the head dims 512, 320/256 and 576/512, and this is {head_dim}")
            .explained("a wider row of the output does not fit one warp's registers, and attn shares it among warps only for these head dims; 320/256 and 576/512 are MLA's")
            .remedy("pad the heads with zeros to one of those", "pad_to=512 | pad_to=576/512")
            .remedy("use `family: portable`, which is slow", "family=portable")
            .around("family=mma head_dim=264", "family=portable head_dim=256 head_dim=576/512"),
        rule("fp8-head-dim", [is(KvDtype, "e4m3"), between(DimFactor, "<16")])
            .because("rows of e4m3 move 16 elements at a time, and the head dim is {head_dim}")
            .explained("the kernels load 16 bytes at a time, which is 16 elements of e4m3")
            .remedy("pad the heads with zeros to a multiple of 16", "pad_to_multiple_of=16")
            .around("kv_dtype=e4m3 head_dim=72", "kv_dtype=f16 head_dim=80"),
        rule("fp8-head-dim-too-wide", [is(Dtype, "e4m3"), between(WidestDim, ">256")])
            .because("e4m3 queries take head dims up to 256, and this is {head_dim}")
            .explained("the kernels for the widest heads take only 16-bit queries")
            .remedy("use f16 or bf16 queries with `kv_dtype: e4m3`", "dtype=f16 kv_dtype=e4m3 | dtype=bf16 kv_dtype=e4m3")
            .around("dtype=e4m3 head_dim=512", "dtype=f16 head_dim=256"),
        rule("mxfp8-head-dim", [is(Dtype, "mxfp8"), is_not(HeadDim, "64 128"), is_not(Key::Family, "tcgen05")])
            .because("mxfp8 takes the head dims 64 and 128, and only on tcgen05 also 192/128; this is {head_dim}")
            .explained("attn has block-scaled `mma.sync` kernels for those two only")
            .remedy("pad narrower heads with zeros", "pad_to=64 | pad_to=128")
            .remedy("use `dtype: e4m3`", "dtype=e4m3")
            .around("dtype=mxfp8 head_dim=96 family=mma", "dtype=e4m3 head_dim=128 family=tcgen05"),
        rule("quant-head-dim-too-wide", [is(Quant, "int8_f16 int8_fp8"), between(WidestDim, ">256")])
            .because("`quant: {quant}` takes head dims up to 256, and this is {head_dim}")
            .explained("the kernels read a sum of int8 products as the low bits of a float, which hold that of 256 channels")
            .remedy("add `otherwise: [{ quant: none, accum: fp32 }]`", "quant=none accum=fp32")
            .around("quant=int8_f16 head_dim=512", "quant=none head_dim=256"),
        rule("backward-head-dim", [is(Backward, "true"), on_tensor_cores(), between(WidestDim, ">256"), is_not(HeadDim, "512")])
            .because("above 256, the backward pass on tensor cores takes only the head dim 512, and this is {head_dim}")
            .explained("320/256 and 576/512 are MLA's absorbed form, which is for decoding")
            .remedy("train MLA in its unabsorbed form, at 192/128", "head_dim=192/128")
            .remedy("use `family: portable`, which is slow", "family=portable")
            .around("backward=true family=mma head_dim=576/512", "backward=false family=portable head_dim=512 head_dim=256"),
    ]
}

/// Rules about what a family does not offer.
fn families() -> Vec<BuiltIn> {
    use Key::{Dtype, Family};
    let mut rules = vec![
        rule("f32-needs-portable", [is(Dtype, "f32"), is_not(Family, "portable")])
            .because("tensor cores would round f32 to fewer bits")
            .remedy("use f16 or bf16", "dtype=f16 | dtype=bf16")
            .remedy_unless_circular("`family: portable`, which is slow", "family=portable")
            .around("dtype=f32 family=mma", "dtype=f16 family=portable"),
    ];
    rules.extend(of_each_family(|family| refuse_the_rest(family, family.design().offers())));
    rules
}

fn of_each_family(rules: impl Fn(Family) -> Vec<BuiltIn>) -> Vec<BuiltIn> {
    Family::concrete().flat_map(rules).collect()
}

/// Rules about options that no kernel has together.
fn options() -> Vec<BuiltIn> {
    use Key::{Accum, Alibi, Backward, Bias, Dropout, Dtype, KvDtype, Layout, Quant, Softcap};
    let clash = |id: &str, [(a, of_a), (b, of_b)]: [(Key, &str); 2], why: &str| {
        let first = |values: &str| values.split(' ').next().unwrap_or_default().to_owned();
        let other = |key, values| other_than(key, values).expect("a clash spares some value");
        rule(id, [is(a, of_a), is(b, of_b)])
            .because(&format!("`{a}: {{{a}}}` cannot go with `{b}: {{{b}}}`: {why}"))
            .explained(why)
            .around(
                &format!("{a}={} {b}={}", first(of_a), first(of_b)),
                &format!("{a}={} {b}={}", other(a, of_a), other(b, of_b)),
            )
    };
    let (int8, fp8, backward) =
        ((Quant, "int8_f16 int8_fp8"), (Dtype, "e4m3 mxfp8"), (Backward, "true"));
    let unquantised = |entry: BuiltIn| {
        entry
            .remedy("leave `quant` out", "quant=none")
            .remedy("add `otherwise: [{ quant: none, accum: fp32 }]`", "quant=none accum=fp32")
    };
    let in_integers = |key: Key| {
        let why = "int8 scores reach the softmax unconverted";
        unquantised(clash(&format!("quant-with-{key}"), [int8, (key, "true")], why))
            .explained("the kernel keeps its scores as integers until the softmax, so it has no real score to cap or to add to")
    };
    let (fp8_cache, dropout) = ((KvDtype, "e4m3 mxfp8"), (Dropout, "true"));
    let in_16_bits = "dtype=f16 kv_dtype=f16 | dtype=bf16 kv_dtype=bf16";
    let no_training = "dropout is for training, and 8-bit kernels have no backward pass";
    let no_gradient = "rounding to 8 bits has no gradient";
    vec![
        in_integers(Softcap),
        in_integers(Alibi),
        in_integers(Bias),
        in_integers(Key::Score),
        clash(
            "quant-with-pages",
            [int8, (Layout, "paged")],
            "every call would quantise the whole cache",
        )
        .remedy(
            "leave `quant` out, and keep the cache in 8 bits with `kv_dtype: e4m3`",
            "quant=none kv_dtype=e4m3",
        ),
        unquantised(clash("quant-with-dropout", [int8, dropout], "dropout is for training"))
            .explained(no_training),
        clash("fp8-with-dropout", [fp8_cache, dropout], "dropout is for training")
            .explained(no_training)
            .remedy("train in f16 or bf16", in_16_bits),
        clash("fp8-with-bias", [fp8, (Bias, "true")], "a bias has the dtype of Q")
            .explained("a bias has the dtype of Q, and no kernel reads one in FP8")
            .remedy("use f16 or bf16 queries", "dtype=f16 | dtype=bf16"),
        clash(
            "mxfp8-layout",
            [(Dtype, "mxfp8"), (Layout, "varlen paged padded")],
            "a scale of V covers 32 tokens, and attn has a layout for those only in dense batches",
        )
        .remedy("use `layout: dense`", "layout=dense")
        .remedy("`dtype: e4m3`", "dtype=e4m3"),
        clash(
            "backward-with-pages",
            [backward, (Layout, "paged")],
            "sequences may share pages, and so their gradients",
        )
        .remedy("pack K and V for training, with `layout: varlen`", "layout=varlen"),
        clash("backward-with-quant", [backward, int8], no_gradient)
            .remedy("leave `quant` out of the variant that trains", "quant=none"),
        clash("backward-with-fp8", [backward, fp8_cache], no_gradient)
            .remedy("train in f16 or bf16", in_16_bits),
        clash(
            "backward-with-f16-sums",
            [backward, (Accum, "fp16 fp16+fp32")],
            "gradients are summed in f32 only",
        )
        .remedy("set `accum` to fp32", "accum=fp32"),
    ]
}

/// Rules about options that mean nothing without another.
fn prerequisites() -> Vec<BuiltIn> {
    let needs = |id: &str, (key, value): (Key, bool), needed: Key, why: &str| {
        rule(id, [is(key, &value.to_string()), is(needed, "false")])
            .because(&format!("`{key}: {value}` needs `{needed}: true`: {why}"))
            .explained(why)
            .remedy_unless_circular(&format!("add `{needed}: true`"), &format!("{needed}=true"))
            .remedy(&format!("leave `{key}` out"), &format!("{key}={}", !value))
            .around(
                &format!("{key}={value} {needed}=false"),
                &format!("{key}={} {needed}=true", !value),
            )
    };
    let bias_grad = (Key::BiasGrad, true);
    vec![
        needs("bias-grad-needs-bias", bias_grad, Key::Bias, "there is no bias to differentiate"),
        needs(
            "bias-grad-needs-backward",
            bias_grad,
            Key::Backward,
            "the backward pass gives the bias's gradient",
        ),
        needs(
            "nondeterministic-needs-backward",
            (Key::Deterministic, false),
            Key::Backward,
            "the forward pass is always deterministic",
        ),
    ]
}

/// Rules that are decided when a kernel is loaded.
fn devices() -> Vec<BuiltIn> {
    vec![
        rule("image-not-for-device", [DeviceCannotRun])
            .because("code for {arch} does not run on {device}")
            .explained("a cubin runs only on its own major version, from its own minor version on, and only PTX reaches later GPUs")
            .remedy("add {device_number} to the architecture list", "arch={device}")
            .remedy("an earlier architecture with +PTX", "arch=8.0 has_ptx=1")
            .examples(
                ["arch=8.9 device=8.6", "arch=10.0a device=10.3", "arch=9.0 device=12.0 has_ptx=0"],
                ["arch=8.6 device=8.9", "arch=10.0f device=10.3", "arch=9.0 device=12.0 has_ptx=1"],
            ),
        rule("driver-too-old", [DriverMajorTooOld])
            .because("the kernels were compiled with CUDA {toolkit}, and the driver supports only {driver}")
            .explained("a driver loads no cubin from a later major version of CUDA")
            .remedy("upgrade the driver to the toolkit's major version", "driver={toolkit}")
            .remedy("build with an older toolkit", "toolkit={driver}")
            .examples(["toolkit=13.0 driver=12.9"], ["toolkit=13.1 driver=13.0", "toolkit=12.8 driver=12.0"]),
        rule("driver-too-old-for-ptx", [NeedsJit, Exceeds(Quantity::Toolkit, Quantity::Driver)])
            .because("only PTX serves {device}, and a CUDA {driver} driver cannot compile PTX from CUDA {toolkit}")
            .explained("a driver cannot compile PTX from a later version of CUDA")
            .remedy("add {device_number} to the architecture list", "arch={device}")
            .remedy("upgrade the driver to the toolkit's version", "driver={toolkit}")
            .examples(
                ["arch=8.0 has_ptx=1 device=9.0 toolkit=12.8 driver=12.6"],
                ["arch=8.0 has_ptx=1 device=9.0 toolkit=12.8 driver=12.8", "arch=8.0 device=8.9 toolkit=12.8 driver=12.6"],
            ),
        rule("shared-memory", [Exceeds(Quantity::SharedBytes, Quantity::SharedLimit)])
            .because("the kernel needs {shared_bytes} B of shared memory, and the device offers {shared_limit} B")
            .explained("its tile was chosen for a GPU with more")
            .remedy("add {device_number} to the architecture list, to get a tile that fits", "shared_bytes={shared_limit}")
            .examples(["shared_bytes=101377 shared_limit=101376"], ["shared_bytes=101376 shared_limit=101376"]),
        rule("failed-on-this-gpu", [between(Quantity::HasFailed, "1")])
            .because("the tuning file says that this kernel failed `selftest` on this GPU model")
            .explained("it gave a wrong result, faulted or hung there")
            .remedy("declare a fallback under `otherwise`, or tune afresh once the cause is mended", "has_failed=0")
            .examples(["has_failed=1"], ["has_failed=0"]),
    ]
}

/// Rules that are decided for each call.
fn calls() -> Vec<BuiltIn> {
    // Positions are 32-bit, and a query's and a key's are added.
    let length = |quantity: Quantity| {
        let name = quantity.name();
        rule(&format!("{}-too-long", name.replace('_', "-")), [between(quantity, ">=1073741824")])
            .because(&format!("{name} is {{{name}}}, and the kernels count positions below 2^30"))
            .explained("positions are 32-bit, and a query's is added to a key's")
            .remedy("split the sequence", &format!("{name}=1048576"))
            .examples([format!("{name}=1073741824")], [format!("{name}=1073741823")])
    };
    let about_values = vec![
        rule("misaligned", [is_not(Key::Family, "portable"), between(Quantity::Alignment, "<16")])
            .because("an address or a stride is a multiple of only {alignment} B, and the kernels move 16 B at a time")
            .explained("tensor-core kernels load and store 16 bytes at a time")
            .remedy("start each tensor, and keep each of its strides, on a multiple of 16 B", "alignment=16")
            .around("family=mma alignment=8", "family=portable alignment=16"),
        rule("scale-not-positive", [between(Quantity::PositiveScale, "0")])
            .because("the kernels take a row's maximum before scaling, which needs a positive scale")
            .remedy("pass a positive scale, and negate or zero Q", "positive_scale=1")
            .examples(["positive_scale=0"], ["positive_scale=1"]),
        rule("alibi-scale-out-of-range", [is(Key::Alibi, "true"), is(Key::Bias, "false"), between(Quantity::ExtremeScale, "1")])
            .because("ALiBi's slopes are divided by the scale, or by the softcap if there is one, which f32 can hold only for those from 1e-30 to 1e30")
            .remedy("keep it within that range, and scale or zero Q instead", "extreme_scale=0")
            .around("alibi=true bias=false extreme_scale=1", "alibi=false bias=true extreme_scale=0"),
    ];
    let k_rope = || between(Quantity::KRopeDim, ">=1");
    let in_one_tensor = "keep all of a key's channels in K";
    let about_k_rope = vec![
        rule("k-rope-head-dim", [k_rope(), is_not(Key::HeadDim, "320/256 576/512")])
            .because("`k_rope` goes with the head dims 320/256 and 576/512, and this is {head_dim}")
            .explained("only the kernels for a latent KV cache (MLA) read a key from two tensors")
            .remedy(in_one_tensor, "k_rope_dim=0")
            .around("k_rope_dim=64 head_dim=192/128", "k_rope_dim=0 head_dim=576/512"),
        rule("portable-k-rope", [is(Key::Family, "portable"), k_rope()])
            .because("the portable family reads a key from one tensor, and the call has `k_rope`")
            .explained("the portable family reads a key from one tensor")
            .remedy(in_one_tensor, "k_rope_dim=0")
            .around("family=portable k_rope_dim=64", "family=mma k_rope_dim=0"),
        rule("backward-k-rope", [between(Quantity::IsBackward, "1"), k_rope()])
            .because("the backward pass reads a key from one tensor, and the call has `k_rope`")
            .explained(
                "the backward pass reads a key from one tensor, and writes its gradient to one",
            )
            .remedy(in_one_tensor, "k_rope_dim=0")
            .around("is_backward=1 k_rope_dim=64", "is_backward=0 k_rope_dim=0"),
    ];
    let about_sizes = vec![
        rule("splits-need-split-kv", [is(Key::SplitKv, "false"), between(Quantity::Splits, ">=1")])
            .because("the call asks for splits, and this kernel has `split_kv: false`")
            .explained("such a kernel has no code to split the keys or to combine the results")
            .remedy("set `split_kv: true`", "split_kv=true")
            .remedy("leave `splits` out of the call", "splits=0")
            .around("split_kv=false splits=1", "split_kv=true splits=0"),
        rule("too-many-splits", [between(Quantity::Splits, ">=65536")])
            .because("the call asks for {splits} splits, and a grid holds 65,535")
            .explained("the splits lie along the grid's y, which holds 65,535 blocks")
            .remedy("ask for fewer or larger splits, or state a lower `max_kv_len`", "splits=256")
            .around("splits=65536", "splits=65535"),
        rule("count-too-large", [between(Quantity::Count, ">=1073741824")])
            .because("the call has {count} tokens, pages, heads, sequences or rows of one sequence, and the kernels count below 2^30")
            .explained("the kernels hold those counts, and sums of them, in 32 bits")
            .remedy("split the call", "count=1048576")
            .around("count=1073741824", "count=1073741823"),
        length(Quantity::QLen),
        length(Quantity::KvLen),
        rule("too-many-blocks", [between(Quantity::Blocks, ">=2147483648")])
            .because("the call needs {blocks} blocks, and a grid holds fewer than 2^31")
            .explained("that is the limit of a grid")
            .remedy("split the batch", "blocks=1048576")
            .examples(["blocks=2147483648"], ["blocks=2147483647"]),
    ];
    [about_values, about_k_rope, of_each_family(|family| family.design().call_rules()), about_sizes]
        .concat()
}

/// Rules about the cubins of a stored catalogue. A fault that has been mended, or a rule that has
/// been lifted, stays here for the interfaces that had it.
fn stored_kernels() -> Vec<BuiltIn> {
    use Key::{Accum, Family, HeadDim, Layout, Quant};
    let of_interface_1 = || between(Quantity::Interface, "1");
    let build_again = "build the catalogue again with `attn build`";
    let current = format!("interface={}", Interface::CURRENT);
    let lacks = |id: &str, flag: Quantity, what: &str| {
        let name = flag.name();
        rule(id, [of_interface_1(), between(flag, "1")])
            .because(&format!("this catalogue's kernel {what}"))
            .explained(&format!("that kernel {what}"))
            .remedy(build_again, &current)
            .around(&format!("interface=1 {name}=1"), &format!("interface=2 {name}=0"))
    };
    vec![
        rule("quant-head-dim", [of_interface_1(), is_not(Quant, "none"), is_not(HeadDim, "64 128")])
            .because("in this catalogue `quant: {quant}` takes the head dims 64 and 128, and this is {head_dim}")
            .explained("that release had quantising kernels for those two only")
            .remedy(build_again, &current)
            .around("interface=1 quant=int8_f16 head_dim=96", "interface=2 quant=none head_dim=128"),
        rule("interface-1-packed-wgmma", [of_interface_1(), is(Family, "wgmma"), is(Layout, "varlen")])
            .because("this catalogue's kernel loads packed tensors through a tensor map that begins before them, which faults where that memory is unmapped")
            .explained("that kernel loads packed tensors through a tensor map that begins before them, which faults where that memory is unmapped")
            .remedy(build_again, &current)
            .around("interface=1 family=wgmma layout=varlen", "interface=2 family=mma layout=dense"),
        rule("interface-1-k-rope", [of_interface_1(), between(Quantity::KRopeDim, ">=1")])
            .because("this catalogue's kernel reads a key from one tensor, and the call has `k_rope`")
            .explained("that kernel reads a key from one tensor")
            .remedy(build_again, &current)
            .around("interface=1 k_rope_dim=64", "interface=2 k_rope_dim=0"),
        lacks("interface-1-d-lse", Quantity::HasDLse, "takes no gradient of the log-sum-exp"),
        lacks("interface-1-dropout-state", Quantity::HasDropoutState, "takes dropout's seed and offset only from the host"),
        lacks("interface-1-merge-backward", Quantity::IsMergeBackward, "has no backward pass for a merge"),
        rule(
            "interface-1-long-fp8-sums",
            [of_interface_1(), is(Quant, "int8_fp8"), is(Accum, "fp32"), OnArch(vec![Sm(89)]), between(Quantity::KvLen, ">=1024")],
        )
        .because("this catalogue's kernel sums all {kv_len} keys in the FP8 MMA's 13-bit accumulator, which loses 2% of the output at 1,024 keys and 28% at 16,384")
        .explained("that kernel sums all keys in the FP8 MMA's 13-bit accumulator, which loses 2% of the output at 1,024 keys and 28% at 16,384")
        .remedy(&format!("{build_again}; or, if no sequence has 1,024 keys, state `max_kv_len`"), &format!("{current} | kv_len=1023"))
        .around(
            "interface=1 quant=int8_fp8 accum=fp32 arch=8.9 device=12.0 kv_len=1024",
            "interface=2 quant=int8_f16 accum=fp32+fp32 arch=12.0 kv_len=1023",
        ),
    ]
}
