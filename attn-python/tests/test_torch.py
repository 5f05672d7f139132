"""The operators under PyTorch's machinery: opcheck, compile, streams, graphs and threads."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import attend, close, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attn_kernels
from attn_kernels import attention, scaled_dot_product_attention

DIM = 64


def qkv(tokens=20, dim=DIM, **how):
    return [randn(2, tokens, heads, dim, **how) for heads in (4, 2, 2)]


def indices(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Recorder(TorchDispatchMode):
    """Keeps the arguments with which a function calls attn's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.namespace == "attn_kernels":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def copied(value, grad):
    if isinstance(value, (list, tuple)):
        return [copied(item, grad) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(grad and value.is_floating_point())


def total(results):
    return sum(x.sum() for x in results)


CALLS = {
    "attend": lambda: attention(*qkv(), mask="causal", out_order="bhsd", return_lse=True),
    "attend_into": lambda: attention(*qkv(), out=randn(2, 20, 4, DIM), return_lse=True),
    "attend_for_training": lambda: attention(*qkv(dim=59, grad=True)),
    "attend_backward": lambda: total(
        attention(*qkv(grad=True), bias=randn(20, 20, grad=True), return_lse=True)
    ).backward(),
    "merge": lambda: attn_kernels.merge(*(attention(*qkv(), return_lse=True) for _ in "ab")),
    "merge_backward": lambda: total(
        attn_kernels.merge(*[(qkv(grad=True)[0], randn(2, 4, 20, dtype=torch.float32))] * 2)
    ).backward(),
    "append": lambda: attn_kernels.append(
        *(*randn(2, 2, 2, DIM), randn(4, 4, 2, DIM), randn(4, 4, 2, DIM)),
        slots=indices(3, 9),
        positions=indices(1, 0),
        cos=randn(2, DIM),
        q=randn(2, 4, DIM),
    ),
    "copy": lambda: attn_kernels.copy_pages(
        randn(4, 4, 2, DIM), randn(4, 4, 2, DIM), indices(0), indices(1)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operator_passes_opcheck(name):
    with Recorder() as recorder:
        CALLS[name]()
    operator, arguments = recorder.calls[-1]
    assert operator.name() == f"attn_kernels::{name}"
    arguments = copied(arguments, grad=name in ("attend_for_training", "merge"))
    assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def test_a_compiled_function_is_one_graph_for_every_length_and_has_the_same_gradients():
    def layer(q, k, v):
        left = q.shape[1] // 2
        out, lse = attention(q, k, v, window=(left, 0), scale=0.1, return_lse=True)
        return out * lse.mT[..., None].half()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (20, 26):
        inputs = qkv(tokens, grad=True)
        outs = [function(*inputs) for function in (compiled, layer)]
        gradients = [torch.autograd.grad(out.sum(), inputs) for out in outs]
        assert torch.equal(*outs) and all(map(torch.equal, *gradients))
    assert counter.frame_count == 1


def test_every_kind_of_option_and_every_function_compiles_whole():
    def layer(q, k, v, group, caches, out):
        attn_kernels.append(k[0], v[0], *caches, slots=torch.arange(20, device="cuda"))
        first = attention(
            *(q, k, v),
            visible="group[query] == group[key]",
            score="score * gain[head]",
            inputs={"group": group, "gain": torch.ones(4, device="cuda")},
            otherwise=[{"family": "portable"}],
            out_dtype=torch.float16,
            return_lse=True,
        )
        second = attention(q, k, v, out=out, return_lse=True)
        q, k, v = (x.transpose(1, 2) for x in (attn_kernels.merge(first, second)[0], k, v))
        with torch.autocast("cuda"):
            return scaled_dot_product_attention(q[None].float(), k, v, enable_gqa=True)

    inputs, results = [*qkv(), torch.arange(20).int().cuda() // 7], []
    for function in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        written = torch.zeros(2, 5, 4, 2, DIM).half().cuda(), torch.zeros_like(inputs[0])
        results.append([function(*inputs, *written), *written])
    assert all(map(torch.equal, *results)) and all(x.any() for x in results[0])


def test_dropout_draws_anew_when_compiled_and_again_alike_under_checkpointing():
    def layer(q, k, v):
        return attention(q, k, v, dropout=0.5) - attention(q, k, v, dropout=0.5)

    inputs, results = qkv(grad=True), []
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for function in (layer, compiled, lambda *x: checkpoint(layer, *x, use_reentrant=False)):
        torch.manual_seed(1)
        out = function(*inputs)
        results.append(
            torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out.sum(), inputs))])
        )
    assert out.any() and all(torch.equal(results[0], other) for other in results[1:])


def test_whatever_observes_operators_sees_this_one():
    inputs, others = qkv(), qkv()
    exact, _ = attend(*others)
    close(make_fx(lambda *x: attention(*x))(*inputs)(*others), exact)
    close(attention(others[0], others[1], torch._neg_view(others[2])), -exact)
    assert attention(*(x.to("meta") for x in inputs)).shape == exact.shape
    with torch.autograd.profiler.profile() as profile:
        attention(*inputs)
    assert "attn_kernels::attend" in [event.name for event in profile.function_events]


def test_a_call_runs_on_the_current_stream():
    """The simulator runs only what is waited for, so work on another stream would not be done."""
    q, k, v = qkv()
    exact, side = attend(q * 2, k, v)[0], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        close(attention(q * 2, k, v).cpu(), exact)


def test_threads_share_gpus_and_kernels():
    def work(at):
        device = f"cuda:{at % 2}"
        with torch.cuda.stream(torch.cuda.Stream(device)):
            inputs = qkv(dim=32, device=device)
            close(attention(*inputs), attend(*inputs)[0])

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(4)))) == 4


def test_a_graph_replays_an_append_and_a_decode_on_new_values():
    q, (k, v), caches = randn(1, 4, DIM), randn(2, 1, 2, DIM), randn(2, 2, 16, 2, DIM)
    paged = {"cu_seqlens_q": indices(0, 1), "kv_lens": indices(5), "block_table": indices([0, 1])}

    def step():
        attn_kernels.append(k, v, *caches, **paged)
        return attention(q, *caches, mask="causal", **paged)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for length in (6, 20):
        for tensor in (q, k, v):
            tensor.normal_()
        paged["kv_lens"].fill_(length)
        graph.replay()
        keys, values = caches.flatten(1, 2)[:, None, :length]
        assert torch.equal(keys[0, -1], k[0])
        close(out, attend(q[None], keys, values)[0][0])


def captured(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    graph.replay()
    return result


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_use_in_a_capture_is_an_error_unless_it_was_precompiled(tmp_path, caplog):
    inputs = qkv(dim=16)
    with pytest.raises(attn_kernels.Error, match="first use .* being captured.*precompile"):
        captured(lambda: attention(*inputs))
    file = tmp_path / "variants.yaml"
    file.write_text("version: 1\nvariants:\n  small: { dtype: f16, head_dim: 16 }\n")
    with caplog.at_level(logging.DEBUG, "attn_kernels"):
        (name,) = attn_kernels.precompile(file)
    assert [name in line for line in caplog.messages] == [True]
    close(captured(lambda: attention(*inputs)), attend(*inputs)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_each_replay_draws_a_new_dropout_mask_for_both_passes(compiled):
    """With no scores, and the identity for V and for dO, the output and dV are the weights."""
    q, eye = torch.zeros(1, DIM, 1, DIM).half().cuda(), torch.eye(DIM).half().cuda()[None, :, None]
    layer = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention

    def step():
        v = eye.clone().requires_grad_()
        out = layer(q, q, v, dropout=0.25)
        return out.detach(), *torch.autograd.grad(out, v, eye)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, d_v = step()

    def replayed():
        graph.replay()
        assert torch.equal(d_v[0, :, 0].T, out[0, :, 0])
        return out.cpu() != 0

    torch.manual_seed(1)
    first, second = replayed(), replayed()
    assert abs(first.float().mean() - 0.75) < 0.03
    assert abs((first == second).float().mean() - (0.75**2 + 0.25**2)) < 0.03
    torch.manual_seed(1)
    assert torch.equal(replayed(), first)


def test_a_precompiled_deterministic_kernel_serves_a_call_that_needs_none(tmp_path, caplog):
    file = tmp_path / "variants.yaml"
    file.write_text("version: 1\nvariants:\n  v: { dtype: f16, head_dim: 8, backward: true }\n")
    attn_kernels.precompile(file)
    with caplog.at_level(logging.DEBUG, "attn_kernels"):
        attention(*qkv(dim=8, grad=True), deterministic=False).sum().backward()
    assert not caplog.messages


def test_a_bad_file_for_precompile_is_named(tmp_path):
    file = tmp_path / "variants.yaml"
    with pytest.raises(attn_kernels.InvalidArgument, match="variants.yaml"):
        attn_kernels.precompile(file)
    file.write_text(
        "version: 1\nvariants:\n  hopper: { dtype: f16, head_dim: 64, family: wgmma }\n"
    )
    with pytest.raises(attn_kernels.Unsupported, match="wgmma-needs-sm90a"):
        attn_kernels.precompile(file, "cuda:0")
