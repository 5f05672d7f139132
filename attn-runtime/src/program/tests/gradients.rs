//! Which kernel a backward call gets, and what is asked of its optional tensors.

use attn_spec::rules::Facts;
use attn_spec::{AttentionConfig, Config, Dtype, Key, Plan, Table, Value, Variant, Variants};

use super::{Counts, requests, selector};
use crate::ErrorKind;
use crate::request::{Geometry, Gradients, Operand, Request, Role, Splits};
use crate::selector::Selector;

const COUNTS: Counts = Counts { sequences: 3, q_tokens: 5, kv_tokens: 7, heads: 4, kv_heads: 2 };
const TRAINING: &str = "dtype=f16 head_dim=64 backward=true";

/// A selector for `keys`, with its forward and its backward call.
fn passes(keys: &str) -> (Selector, [Request; 2]) {
    let (selector, config) = selector(keys);
    (selector, requests(&config, COUNTS, Splits::Auto).unwrap().try_into().unwrap())
}

/// A variant `v` that trains with these values of `deterministic`.
fn table_with(values: &[bool]) -> Table {
    let (plain, _) = selector(TRAINING);
    let settings = TRAINING.parse::<Facts>().unwrap().settings;
    let mut axes: Vec<_> = settings.iter().map(|(key, value)| (key, vec![value])).collect();
    axes.push((Key::Deterministic, values.iter().copied().map(Value::Flag).collect()));
    let variants = vec![Variant { name: "v".into(), axes, ..Variant::default() }];
    let (file, archs) = (Variants { variants, ..Variants::default() }, "12.0".parse().unwrap());
    let table = Plan::new(&file, &archs, plain.table.toolkit).unwrap().table("v", |_| true);
    Table::unpack(&table.pack(), &attn_spec::pack_guards(&[])).unwrap()
}

/// What a forward and a backward call get that say nothing, `true` and `false`: `d` for a deterministic kernel, `n`
/// for the other kind, and `-` for an error.
fn served_by(selector: crate::Result<Selector>) -> String {
    let Ok(selector) = selector else { return "none".into() };
    let letter = |mut request: Request, said: Option<bool>| {
        if let Some(said) = said {
            request.options.choose(Key::Deterministic, Value::Flag(said));
        }
        match selector.select(&request).map(|choice| choice.kernel.config.deterministic) {
            Ok(true) => 'd',
            Ok(false) => 'n',
            Err(_) => '-',
        }
    };
    let of = |request| [None, Some(true), Some(false)].map(|said| letter(request, said));
    passes(TRAINING).1.map(|request| String::from_iter(of(request))).join(" ")
}

#[test]
fn only_a_call_or_a_selection_that_allows_it_gets_a_nondeterministic_backward_pass() {
    let device = selector(TRAINING).0.device;
    let open = AttentionConfig::new(Dtype::F16, 64);
    for (built, of_variant, of_catalogue, selected) in [
        (&[true][..], "ddd ddd", "ddd ddd", ["ddd ddd", "ddd ddd", "none"]),
        (&[false], "nnn n-n", "nnn --n", ["nnn --n", "none", "nnn n-n"]),
        (&[false, true], "ddn ddn", "ddn ddn", ["ddn ddn", "ddd ddd", "nnn n-n"]),
    ] {
        let table = table_with(built);
        let catalogue = Selector::of_catalogue(table.clone(), device);
        assert_eq!(served_by(Selector::new(&table, device)), of_variant, "{built:?}");
        assert_eq!(served_by(catalogue.narrowed_to_variant("v")), of_variant, "{built:?}");
        let configs = [open, open.backward(true), open.backward(true).deterministic(false)];
        let served = configs.map(|config| served_by(catalogue.narrowed_to(&config)));
        assert_eq!(served, selected, "{built:?}");
        assert_eq!(served_by(Ok(catalogue)), of_catalogue, "{built:?}");
    }
}

#[test]
fn a_kernel_that_is_compiled_on_demand_is_nondeterministic_only_for_a_backward_call() {
    let configs = passes(TRAINING).1.map(|mut request| {
        request.options.choose(Key::Deterministic, Value::Flag(false));
        request.config()
    });
    let plain = Config::new(Dtype::F16, 64.into());
    assert_eq!(configs, [plain, Config { backward: true, deterministic: false, ..plain }]);
}

#[test]
fn the_gradient_of_a_bias_has_its_shape_or_sums_an_axis_that_is_expanded() {
    let (selector, [forward, backward]) = passes(&format!("{TRAINING} bias=true bias_grad=true"));
    let (gradients, bias) = (backward.gradients.unwrap(), backward.bias.unwrap());
    let d_bias = gradients.d_bias.unwrap();
    let with = |bias: Option<Operand>, d_bias| {
        let gradients = Some(Gradients { d_bias: Some(d_bias), ..gradients });
        Request { bias, gradients, ..backward }
    };
    let problem = |request: Request| {
        let error = selector.select(&request).err()?;
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        Some(error.to_string())
    };
    let shaped =
        |shape| Operand { geometry: Geometry::contiguous(shape, [0, 1, 2]).unwrap(), ..d_bias };
    let expanded =
        Operand { geometry: Geometry::strided([3, 5, 4, 7], [0, 28, 7, 1]).unwrap(), ..bias };
    for shape in [[3, 5, 4, 7], [1, 5, 4, 7]] {
        assert_eq!(problem(with(Some(expanded), shaped(shape))), None);
    }
    let mut early = forward;
    early.arrays[Role::DLse] = backward.arrays[Role::DLse];
    let (dq, address) = (gradients.of_inputs[0].address, bias.address);
    for (request, words) in [
        (with(Some(expanded), shaped([3, 5, 1, 7])), "is [3, 1, 5, 7], and must be [3, 4, 5, 7]"),
        (with(Some(bias), shaped([3, 5, 4, 7])), "and must be [1, 4, 5, 7]"),
        (with(Some(bias), shaped([1, 5, 4, 1])), "and must be [1, 4, 5, 7]"),
        (with(Some(bias), Operand { dtype: Dtype::F32, ..d_bias }), "is f32, and must be f16"),
        (with(Some(bias), Operand { address, ..d_bias }), "d_bias overlaps the bias"),
        (with(Some(bias), Operand { address: dq, ..d_bias }), "dq overlaps d_bias"),
        (with(None, d_bias), "d_bias needs a call with a bias"),
        (early, "d_lse needs a backward call"),
    ] {
        let problem = problem(request);
        assert!(problem.as_ref().is_some_and(|text| text.contains(words)), "{problem:?}");
    }

    let (without, _) = passes(&format!("{TRAINING} bias=true"));
    let error = without.select(&backward).unwrap_err();
    assert!(error.kind() == ErrorKind::NotBuilt && error.to_string().contains("bias_grad: true"));
}
