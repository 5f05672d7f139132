"""What training needs beside the gradients of Q, K and V in 16 bits."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import attend, close, randn
from test_attention import DIM, causal, check_gradients, f64, qkv

import attn_kernels
from attn_kernels import FallbackWarning, InvalidArgument, _host, attention
from attn_kernels.flash_attn import flash_attn_func


@pytest.mark.parametrize("shape", [(2, 4, 20, 33), (4, 20, 33), (2, 1, 1, 33), (33,)])
def test_a_bias_gets_its_gradient_summed_over_what_it_is_broadcast_along(shape):
    inputs = [*qkv(grad=True), randn(*shape, grad=True)]
    wide = f64(inputs)
    results = attention(*inputs[:3], bias=inputs[3], return_lse=True)
    check_gradients(results, inputs, attend(*wide[:3], bias=wide[3]), wide)


def test_each_element_of_an_expanded_bias_has_a_gradient_of_its_own():
    tensors, stored = qkv(dim=59), randn(1, 4, 1, 33, grad=True)
    (wide,) = f64([stored])
    bias, exact_bias = (x.expand(2, 4, 20, 33) for x in (stored, wide))
    out, exact = (
        attention(*tensors, bias=bias, scale=-0.1),
        attend(*tensors, bias=exact_bias, scale=-0.1),
    )
    check_gradients([out], [bias, stored], exact[:1], [exact_bias, wide])


def test_an_f32_bias_is_not_rounded_for_the_sake_of_its_gradient():
    inputs = [*qkv(grad=True), (randn(4, 20, 33, dtype=torch.float32) + 4096).requires_grad_()]
    wide = f64(inputs)
    out = attention(*inputs[:3], bias=inputs[3])
    check_gradients([out], inputs, attend(*wide[:3], bias=wide[3])[:1], wide)


@pytest.mark.parametrize("compiled", [False, True])
def test_sdpas_float_mask_is_learnt(compiled):
    sdpa = attn_kernels.scaled_dot_product_attention
    if compiled:
        sdpa = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    mask = randn(4, 20, 33).index_fill(2, torch.tensor([3]).cuda(), -math.inf)
    inputs = [x.requires_grad_() for x in (*(x.transpose(1, 2) for x in qkv()), mask)]
    wide = f64(inputs)
    exact = F.scaled_dot_product_attention(*wide, enable_gqa=True)
    check_gradients([sdpa(*inputs, enable_gqa=True)], inputs, [exact], wide)


def test_by_hand_the_lse_and_the_bias_have_autograds_gradients():
    inputs = [*qkv(grad=True), randn(4, 20, 33, grad=True)]
    results = attention(*inputs[:3], bias=inputs[3], return_lse=True)
    d_out, d_lse = (torch.randn_like(x) for x in results)
    with torch.no_grad():
        by_hand = attn_kernels.attention_backward(
            d_out, *inputs[:3], *results, d_lse=d_lse, bias=inputs[3], bias_grad=True
        )
    wanted = torch.autograd.grad(results, inputs, [d_out, d_lse])
    assert len(by_hand) == 4 and all(map(torch.equal, by_hand, wanted))
    for keywords, message in [
        ({"bias_grad": True}, "give `bias`"),
        ({"d_lse": d_lse.mT}, r"d_lse is \[2, 20, 4\]"),
        ({"d_lse": d_lse.half()}, "d_lse is float16"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            attn_kernels.attention_backward(d_out, *inputs[:3], *results, **keywords)


def test_f32_trains_on_the_slow_family():
    inputs = qkv(dim=16, dtype=torch.float32, grad=True)
    wide, d_out = f64(inputs), randn(2, 20, 4, 16, dtype=torch.float32)
    with pytest.warns(FallbackWarning, match="family=portable"):
        found = torch.autograd.grad(attention(*inputs), inputs, d_out)
    wanted = torch.autograd.grad(attend(*wide)[0], wide, d_out.cpu().double())
    for pair in zip(found, wanted, strict=True):
        close(*pair)


@pytest.mark.parametrize("dim", [512, 500])
def test_the_widest_heads_train_on_tensor_cores(dim):
    inputs = qkv(dim=dim, grad=True)
    wide = f64(inputs)
    check_gradients([attention(*inputs)], inputs, attend(*wide)[:1], wide)


@pytest.mark.parametrize("axes", ["bhsd", "packed"])
def test_a_merge_has_gradients_where_a_part_or_both_saw_no_key(axes):
    outs, lses = randn(2, 1, 9, 4, DIM), randn(2, 1, 4, 9, dtype=torch.float32)
    lses[0, ..., :2], lses[1, ..., 1] = -math.inf, -math.inf
    outs, lses = inputs = [outs.requires_grad_(), lses.requires_grad_()]
    if axes == "packed":
        out, lse = (x[None] for x in attn_kernels.merge(*zip(outs[:, 0], lses[:, 0], strict=True)))
    else:
        out, lse = attn_kernels.merge(*zip(outs.transpose(2, 3), lses, strict=True), axes=axes)
        out = out.transpose(1, 2)
    wide, seen = f64(inputs), torch.arange(9) != 1
    parts, part_lses = wide[0][:, :, seen], wide[1][..., seen]
    exact = torch.einsum("pbshd,pbhs->bshd", parts, part_lses.softmax(0)), part_lses.logsumexp(0)
    check_gradients([out[:, seen], lse[..., seen]], inputs, exact, wide)


@pytest.fixture
def workspace(monkeypatch):
    """The workspace of a function's backward pass, which is larger where dQ is summed in f32."""
    sizes, allocate = [], _host.allocate
    monkeypatch.setattr(_host, "allocate", lambda *x: sizes.append(x[1]) or allocate(*x))

    def of(function, switch=False):
        inputs = qkv(grad=True)
        wide, out = f64(inputs), function(*inputs)
        torch.use_deterministic_algorithms(switch)
        try:
            check_gradients([out], inputs, attend(*wide, visible=causal())[:1], wide)
        finally:
            torch.use_deterministic_algorithms(False)
        return sizes[-1]

    return of


def test_gradients_are_deterministic_unless_both_the_call_and_pytorch_allow_otherwise(workspace):
    def ours(**options):
        return lambda *x: attention(*x, mask="causal", **options)

    def flash(**keywords):
        return lambda *x: flash_attn_func(*x, causal=True, **keywords)

    ordered, unordered = workspace(ours()), workspace(ours(deterministic=False))
    assert ordered < unordered == workspace(flash())
    assert workspace(ours(deterministic=True)) == workspace(flash(deterministic=True)) == ordered
    assert workspace(ours(deterministic=False), True) == workspace(flash(), True) == ordered


def test_kept_tiles_serve_a_backward_pass_whose_d_out_repeats_its_rows_on_hopper():
    inputs, shown = qkv(device="cuda:1", grad=True), torch.rand(20, 33) < 0.7
    options = {"attn_mask": shown.to("cuda:1")[None, None]}
    kept = attn_kernels.sort_tiles(*inputs, **options)
    d_out = randn(2, 1, 4, DIM, device="cuda:1").expand(2, 20, 4, DIM)
    got = torch.autograd.grad(attention(*inputs, sorted_tiles=kept, **options), inputs, d_out)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    exact = torch.autograd.grad(attend(*wide, visible=shown)[0], wide, d_out.cpu().double())
    for own, expected in zip(got, exact, strict=True):
        close(own, expected)
