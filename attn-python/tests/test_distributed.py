"""Ring and Ulysses attention on four gloo processes, and on two groups of two of them.

The processes start once: this file runs as a script, and forks them before it touches CUDA. Each
does every case and saves what it got, which the tests then judge. The pairs are ranks 0 and 2, and
1 and 3, so that a rank in a group is not its rank in the world.
"""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import attend, close, randn

import attn_kernels
from attn_kernels import distributed
from attn_kernels.distributed import gather, ring_attention, shard, ulysses_attention
from attn_kernels.testing import run_torch_on_host

WORLD, TOKENS, HEADS, KV_HEADS = 4, 72, 4, 2
SCHEMES = {"ring": ring_attention, "ulysses": ulysses_attention}
CASES = [
    (scheme, size, mask, order)
    for scheme in SCHEMES
    for size in (2, 4)
    for mask, order in [("none", "zigzag"), ("causal", "zigzag"), ("causal", "contiguous")]
]
DOCUMENTS = [0, 5, 50, TOKENS]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def inputs():
    """Q, K, V and the output's gradient, the same in every process."""
    torch.manual_seed(1)
    return [randn(2, TOKENS, heads, 64) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]


def per_head():
    torch.manual_seed(2)
    return {"sinks": randn(HEADS, dtype=torch.float32), "bias": randn(1, HEADS, TOKENS, TOKENS)}


def with_gradients(function, q, k, v, d_out, *more):
    leaves = [x.detach().requires_grad_() for x in (q, k, v, *more)]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out))]


# What each process does.


def sharded(function, group, order, **options):
    """The whole output and gradients, computed from shards."""
    where = {"group": group, "order": order}
    shards = [shard(x, **where) for x in inputs()]
    results = with_gradients(lambda *qkv: function(*qkv, **where, **options), *shards)
    return [gather(x, **where).cpu() for x in results]


def scores_computed(group, order):
    """The visible scores in each of this rank's calls, in the forward and the backward pass."""
    counts = []

    def counting(function, first):
        def call(*arguments, **options):
            queries, keys = arguments[first].shape[1], arguments[first + 1].shape[1]
            causal = options.get("mask") == "causal"
            counts.append(queries * (keys + 1) // 2 if causal else queries * keys)
            return function(*arguments, **options)

        return call

    with mock.patch.multiple(
        distributed._ring,
        attention=counting(distributed._ring.attention, 0),
        attention_backward=counting(attn_kernels.attention_backward, 1),
    ):
        results = sharded(ring_attention, group, order, mask="causal")
    return results, counts


def ring_with_sinks():
    shards = [shard(x.transpose(1, 2), 2) for x in inputs()]

    def function(q, k, v, sinks):
        return ring_attention(q, k, v, axes="bhsd", mask="causal", scale=0.2, sinks=sinks)

    *results, d_sinks = with_gradients(function, *shards, per_head()["sinks"])
    return [gather(x, 2).transpose(1, 2).cpu() for x in results], d_sinks.cpu()


def ulysses_with_options():
    q, k, v, _ = (shard(x) for x in inputs())
    visible = "key >= 3 * head || key == query"
    return gather(ulysses_attention(q, k, v, visible=visible, **per_head())).cpu()


def ulysses_packed():
    q, k, v, _ = (shard(x[0], 0) for x in inputs())
    bounds = torch.tensor(DOCUMENTS, dtype=torch.int32, device="cuda")
    out = ulysses_attention(q, k, v, mask="causal", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    return gather(out, 0).cpu()


def ulysses_learning_a_bias():
    def function(q, k, v, bias):
        return ulysses_attention(q, k, v, bias=bias)

    return with_gradients(function, *map(shard, inputs()), per_head()["bias"])[-1].cpu()


def ulysses_with_dropout():
    """Heads with the same inputs, under generators with the same seed."""
    torch.manual_seed(3)
    x = shard(randn(1, TOKENS, 1, 64).repeat(1, 1, HEADS, 1))
    return gather(ulysses_attention(x, x, x, dropout=0.5)).cpu()


def with_options():
    return {
        "d_bias": ulysses_learning_a_bias(),
        "dropout": ulysses_with_dropout(),
        "sinks": ring_with_sinks(),
        "options": ulysses_with_options(),
        "packed": ulysses_packed(),
    }


def refusals(rank):
    def qkv(tokens, heads=HEADS):
        return [torch.zeros(1, tokens, heads, 64, dtype=torch.float16, device="cuda")] * 3

    calls = {
        "unequal ring": lambda: ring_attention(*qkv(10 if rank == 3 else 8)),
        "unequal ulysses": lambda: ulysses_attention(*qkv(7 if rank == 0 else 8)),
        "unequal gather": lambda: gather(qkv(8 + 2 * rank)[0]),
        "other mask": lambda: ring_attention(*qkv(8), mask="causal" if rank else "none"),
        "odd shard": lambda: ring_attention(*qkv(7), mask="causal"),
        "indivisible sequence": lambda: shard(qkv(20)[0]),
        "indivisible heads": lambda: ulysses_attention(*qkv(8, heads=6)),
        "window": lambda: ring_attention(*qkv(8), window=(4, 0)),
        "local sinks": lambda: ulysses_attention(*qkv(8, 8), sinks=torch.zeros(2, device="cuda")),
        "order": lambda: ring_attention(*qkv(8), order="striped"),
        "tracked gather": lambda: gather(qkv(8)[0].requires_grad_()),
    }
    raised = {}
    for name, call in calls.items():
        try:
            call()
        except attn_kernels.Error as error:
            raised[name] = f"{type(error).__name__}: {error}"
    return raised


def main(rank, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), WORLD, rank)
    pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    got = {"refusals": refusals(rank)}
    for case in CASES:
        scheme, size, mask, order = case
        group = pair if size == 2 else None
        if (scheme, mask) == ("ring", "causal"):
            got[case], got["work", size, order] = scores_computed(group, order)
        else:
            got[case] = sharded(SCHEMES[scheme], group, order, mask=mask)
    got["positions"] = shard(torch.arange(16), 0).tolist()
    got.update(with_options())
    torch.save(got, folder / f"{rank}.pt")
    dist.destroy_process_group()


# What the results must be.


@pytest.fixture(scope="module")
def on_one_device():
    """This also compiles the common kernels, once and not in every process."""
    return {
        mask: with_gradients(lambda *qkv, m=mask: attn_kernels.attention(*qkv, mask=m), *inputs())
        for mask in ("none", "causal")
    }


@pytest.fixture(scope="module")
def alone():
    """The cases with kernels of their own, in a group of one. So they too are compiled once."""
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    try:
        return with_options()
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(on_one_device, alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return [torch.load(folder / f"{rank}.pt") for rank in range(WORLD)]


def exact(mask, *more, **options):
    visible = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril() if mask == "causal" else None

    def function(q, k, v, sinks=None):
        return attend(q, k, v, visible=visible, sinks=sinks, **options)[0]

    return with_gradients(function, *(x.cpu().double() for x in (*inputs(), *more)))


def error(actual, expected):
    return float((actual.cpu().double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_outputs_and_gradients_are_those_of_one_device(ranks, on_one_device, case):
    mask = case[2]
    expected = exact(mask)
    for got in ranks:
        for actual, single, wanted in zip(got[case], on_one_device[mask], expected, strict=True):
            close(actual, single)
            close(actual, wanted)
            assert error(actual, wanted) < 1.5 * error(single, wanted)


def test_zigzag_pairs_an_early_chunk_with_a_late_one(ranks):
    expected = [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    assert [got["positions"] for got in ranks] == expected


@pytest.mark.parametrize("size", [2, 4])
def test_causal_work_is_equal_across_ranks_at_every_step(ranks, size):
    group = ranks[:: WORLD // size]
    zigzag = [got["work", size, "zigzag"] for got in group]
    assert all(counts == zigzag[0] for counts in zigzag)
    # Two passes over the triangle, and not one score more.
    assert sum(map(sum, zigzag)) == TOKENS * (TOKENS + 1)
    contiguous = [sum(got["work", size, "contiguous"]) for got in group]
    assert contiguous[-1] > 2 * contiguous[0]


def test_ring_counts_a_sink_once_and_takes_other_axes_and_scales(ranks, alone):
    *expected, d_sinks = exact("causal", per_head()["sinks"], scale=0.2)
    for group in (ranks, [alone]):
        for actual, wanted in zip(group[0]["sinks"][0], expected, strict=True):
            close(actual, wanted)
        close(sum(got["sinks"][1] for got in group), d_sinks, torch.float16)


def test_ulysses_gives_each_rank_the_options_of_its_heads(ranks, alone):
    q, k, v, _ = inputs()
    key, head = torch.arange(TOKENS), torch.arange(HEADS)[:, None, None]
    visible = (key >= 3 * head) | (key == key[:, None])
    for got in (ranks[0], alone):
        close(got["options"], attend(q, k, v, visible=visible, **per_head())[0])


def test_the_ranks_shares_of_a_bias_gradient_add_up(ranks, alone):
    wide = (x.cpu().double() for x in (*inputs(), per_head()["bias"]))
    expected = with_gradients(lambda *x: attend(*x[:3], bias=x[3])[0], *wide)[-1]
    for group in (ranks, [alone]):
        close(sum(got["d_bias"] for got in group), expected)


def test_ulysses_drops_other_weights_on_each_rank(ranks):
    assert len(ranks[0]["dropout"].unique(dim=2).unbind(2)) == HEADS


def test_ulysses_takes_packed_sequences(ranks, alone):
    q, k, v, _ = (x[:1] for x in inputs())
    document = torch.bucketize(torch.arange(TOKENS), torch.tensor(DOCUMENTS), right=True)
    visible = (document[:, None] == document).tril()
    for got in (ranks[0], alone):
        close(got["packed"], attend(q, k, v, visible=visible)[0][0])


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("unequal ring", "InvalidArgument", "lengths [8, 8, 8, 10]"),
        ("unequal ulysses", "InvalidArgument", "lengths [7, 8, 8, 8]"),
        ("unequal gather", "InvalidArgument", "lengths [8, 10, 12, 14]"),
        ("other mask", "InvalidArgument", "the same shapes, dtypes and options"),
        ("odd shard", "InvalidArgument", "two equal chunks"),
        ("indivisible sequence", "InvalidArgument", "pad the sequence to 24"),
        ("indivisible heads", "Unsupported", "ring_attention"),
        ("window", "Unsupported", "`window`"),
        ("local sinks", "InvalidArgument", "give it all 8"),
        ("order", "InvalidArgument", "'zigzag' or 'contiguous'"),
        ("tracked gather", "Unsupported", "detach"),
    ],
)
def test_every_rank_refuses_and_the_group_lives_on(ranks, name, kind, words):
    for got in ranks:
        assert got["refusals"][name].startswith(kind)
        assert words in got["refusals"][name]


def test_a_missing_process_group_is_an_error():
    with pytest.raises(attn_kernels.InvalidArgument, match="init_process_group"):
        shard(torch.arange(8), 0)


if __name__ == "__main__":
    run_torch_on_host()
    torch.multiprocessing.start_processes(main, [Path(sys.argv[1])], WORLD, start_method="fork")
