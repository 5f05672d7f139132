//! What `kernel.cu.tera` is filled with: a kernel's options, tiles and entry points, as C++.

use attn_spec::params::Params;
use attn_spec::text::distinct;
use attn_spec::{Architecture, Entry, Kernel, Key, Source, Value};
use serde_json::json;
use tera::Context;

/// The members of the C++ `Config` that hold one option.
fn members(key: Key, value: Value) -> Vec<String> {
    let name = key.cpp_name();
    let case_of = |enumeration: &str| {
        let case = value.to_string().replace('+', "_");
        format!("static constexpr auto {name} = attn::{enumeration}::{case}")
    };
    vec![match value {
        Value::HeadDim(dim) => {
            let member = |(side, width)| format!("static constexpr int k{side}{name} = {width}");
            return [("Qk", dim.qk), ("V", dim.v)].map(member).into();
        }
        Value::Dtype(dtype) => format!("using {name} = attn::{dtype}"),
        Value::Flag(flag) => format!("static constexpr bool {name} = {flag}"),
        Value::BlockSide(side) => format!("static constexpr int {name} = {}", side.tokens()),
        Value::Quant(_) => case_of("Quant"),
        Value::Accum(_) => case_of("Accum"),
        Value::Mask(_) => case_of("MaskKind"),
        Value::Layout(_) => case_of("Layout"),
        Value::Softmax(_) => case_of("Softmax"),
        Value::Family(_) => case_of("Family"),
        Value::Same => unreachable!("a config holds the dtype that `same` stands for"),
    }]
}

pub(crate) fn context(kernel: &Kernel) -> Context {
    let sources: Vec<_> = kernel.entries().map(|entry| (entry, kernel.source_of(entry))).collect();
    let shape =
        |entry: Entry| Some(json!({ "name": entry.tile_name(), "tile": kernel.tile_of(entry)? }));
    let entry_point = |(entry, source): &(Entry, Source)| {
        let named = || source.parameters.iter().zip(["p", "extra", "maps"]);
        let declared =
            named().map(|(ty, name)| format!("const __grid_constant__ attn::{ty} {name}"));
        let passed: Vec<&str> = named().map(|(_, name)| name).collect();
        json!({
            "name": kernel.name_of(*entry),
            "threads": kernel.block_of(*entry).0,
            "resident_blocks": kernel.tile_of(*entry).map_or(1, |tile| tile.resident_blocks),
            "parameters": declared.collect::<Vec<_>>().join(", "),
            "call": format!("{}({})", source.function, passed.join(", ")),
        })
    };
    let constants = sources.iter().flat_map(|(_, source)| &source.constants);
    let assertions = constants.map(|(constant, value)| format!("attn::{constant} == {value}"));
    let options = Key::ALL.iter().flat_map(|&key| members(key, kernel.config.get(key)));
    let functions = Some(kernel.config.functions).filter(|functions| !functions.is_none());
    let options = options.chain(functions.map(|_| "using Functions = ::Functions".into()));
    let architecture = Architecture::of(kernel.target.sm);

    let mut context = Context::new();
    context.insert("description", &format!("{} for {}", kernel.config, kernel.target));
    context.insert("headers", &distinct(sources.iter().map(|(_, source)| source.header)));
    context.insert("functions", &functions.map(|all| all.to_cuda() + "\n").unwrap_or_default());
    context.insert("options", &options.collect::<Vec<_>>());
    context.insert("narrow_fp8_sums", &architecture.is_none_or(|row| row.has_narrow_fp8_sums));
    context.insert("shapes", &kernel.entries().filter_map(shape).collect::<Vec<_>>());
    context.insert("params_bytes", &size_of::<Params>());
    context.insert("assertions", &distinct(assertions));
    context.insert("entries", &sources.iter().map(entry_point).collect::<Vec<_>>());
    context
}
