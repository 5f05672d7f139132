"""attn_kernels.xformers against f64."""

import math
from types import SimpleNamespace

import pytest
import torch
from reference import attend, close, randn

from attn_kernels import InvalidArgument, Unsupported
from attn_kernels.xformers import memory_efficient_attention, ops
from attn_kernels.xformers.ops.fmha import attn_bias as masks

DIM = 64


def f64(x):
    return x.detach().cpu().double().requires_grad_()


def drawn(picture):
    """A mask with a word for each query, in which `x` is a key that it sees."""
    return torch.tensor([[key == "x" for key in row] for row in picture.split()])


def blocks():
    return masks.BlockDiagonalMask.from_seqlens([3, 1], [4, 2])


def square_blocks():
    return masks.BlockDiagonalMask.from_seqlens([3, 2])


CACHE = [2, 1], 4, [3, 2]
PICTURES = [
    (ops.LowerTriangularMask, "x... xx.."),
    (masks.LowerTriangularFromBottomRightMask, "xxx. xxxx"),
    (lambda: masks.LowerTriangularFromBottomRightMask().make_local_attention(2), ".xx. ..xx"),
    (lambda: masks.LocalAttentionFromBottomRightMask(0, 1), "..xx ...x"),
    (blocks, "xxxx.. xxxx.. xxxx.. ....xx"),
    (lambda: blocks().make_causal(), "x..... xx.... xxx... ....x."),
    (lambda: blocks().make_causal_from_bottomright(), "xx.... xxx... xxxx.. ....xx"),
    (lambda: blocks().make_local_attention(2), "x..... xx.... .xx... ....x."),
    (lambda: square_blocks().make_local_attention(2), "x.... xx... .xx.. ...x. ...xx"),
    (lambda: blocks().make_local_attention_from_bottomright(2), "xx.... .xx... ..xx.. ....xx"),
    (lambda: masks.BlockDiagonalPaddedKeysMask.from_seqlens(*CACHE), "xxx..... xxx..... ....xx.."),
    (
        lambda: masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*CACHE),
        "xx...... xxx..... ....xx..",
    ),
    (
        lambda: masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*CACHE, 2),
        "xx...... .xx..... ....xx..",
    ),
    (
        lambda: masks.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*CACHE, 0, 1),
        ".xx..... ..x..... .....x..",
    ),
]


@pytest.mark.parametrize(("make", "picture"), PICTURES)
def test_each_mask_is_its_picture(make, picture):
    visible = drawn(picture)
    bias = make().to("cpu").materialize((2, *visible.shape))
    assert torch.equal(bias, visible.float().log().expand(2, -1, -1))


# Each of these takes another way to the kernels. Those that train share the kernels of other tests.
@pytest.mark.parametrize(
    ("make", "picture", "trains"), [(*PICTURES[i], i in (1, 6)) for i in (1, 2, 3, 4, 6, 7, 11)]
)
def test_attention_under_a_mask(make, picture, trains):
    visible = drawn(picture)
    q, (k, v) = randn(1, len(visible), 2, DIM, grad=trains), randn(2, 1, visible.shape[1], 2, DIM)
    close(ops.memory_efficient_attention(q, k, v, make()), attend(q, k, v, visible=visible)[0])


def test_masks_of_xformers_itself_are_known_by_their_names_and_fields():
    def i32(values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    mask = type("PagedBlockDiagonalCausalWithOffsetPaddedKeysMask", (SimpleNamespace,), {})(
        q_seqinfo=SimpleNamespace(seqstart=i32([0, 2, 3]), seqstart_py=[0, 2, 3], max_seqlen=2),
        k_seqinfo=SimpleNamespace(seqlen=i32([3, 2])),
        block_tables=i32([[2, 0], [1, 0]]),
        page_size=2,
    )
    q, k, v = randn(1, 3, 2, DIM), randn(1, 6, 2, DIM), randn(1, 6, 2, DIM)
    exact, _ = attend(q, k, v, visible=drawn("....xx x...xx ..xx.."))
    close(memory_efficient_attention(q, k, v, mask), exact)


def test_a_list_of_batches_is_packed_trained_and_split_again():
    batches = [randn(2, 3, 3, 2, DIM, grad=True), randn(1, 5, 3, 2, DIM, grad=True)]
    mask, packed = ops.fmha.BlockDiagonalMask.from_tensor_list(batches)
    causal = mask.make_causal_from_bottomright()
    outs = mask.split(memory_efficient_attention(*packed.unbind(2), causal))
    for batch, out in zip(batches, outs, strict=True):
        wide, tokens = f64(batch), batch.shape[1]
        exact, _ = attend(*wide.unbind(2), visible=torch.ones(tokens, tokens).tril().bool())
        close(out, exact)
        (gradient,) = torch.autograd.grad(out.sum(), batch, retain_graph=True)
        close(gradient, torch.autograd.grad(exact.sum(), wide)[0])


def test_lists_of_queries_and_keys_split_by_their_own_lengths():
    queries, keys = [randn(2, 3, 8), randn(1, 4, 8)], [randn(2, 5, 8), randn(1, 2, 8)]
    mask, q, k, v = masks.BlockDiagonalMask.from_tensor_lists_qkv(queries, keys)
    assert v is None
    parts = [*mask.split_queries(q), *mask.split_kv(k)]
    assert all(torch.equal(a, b) for a, b in zip(parts, queries + keys, strict=True))


def test_three_axes_are_one_head_of_any_width():
    q, k, v, bias = randn(3, 20, 59), randn(3, 7, 59), randn(3, 7, 59), randn(3, 20, 7)
    out = memory_efficient_attention(q, k, v, bias, scale=-0.2, output_dtype=torch.float16)
    exact, _ = attend(*(x[:, :, None] for x in (q, k, v)), bias=bias[:, None], scale=-0.2)
    close(out, exact[:, :, 0])


def test_a_boolean_tensor_says_which_keys_are_seen():
    q, (k, v), visible = randn(2, 20, 2, DIM), randn(2, 2, 7, 2, DIM), randn(2, 1, 20, 7) > 0
    close(memory_efficient_attention(q, k, v, visible), attend(q, k, v, visible=visible)[0])


def test_five_axes_are_groups_of_heads():
    q, (k, v), bias = randn(2, 20, 2, 3, DIM), randn(2, 2, 7, 2, 1, DIM), randn(2, 2, 1, 20, 7)
    exact, _ = attend(
        q.flatten(2, 3), k[:, :, :, 0], v[:, :, :, 0], bias=bias[:, :, 0].repeat_interleave(3, 1)
    )
    k, v = k.expand(2, 7, 2, 3, DIM), v.expand(2, 7, 2, 3, DIM)
    close(memory_efficient_attention(q, k, v, bias), exact.view(q.shape))
    close(memory_efficient_attention(q, k.contiguous(), v, bias), exact.view(q.shape))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_learned_bias_gets_its_gradient(compiled):
    def layer(q, k, v, bias):
        return memory_efficient_attention(q, k, v, ops.LowerTriangularMask().add_bias(bias))

    if compiled:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = [*(randn(2, n, 2, DIM, grad=True) for n in (5, 7, 7)), randn(1, 2, 5, 7, grad=True)]
    with torch.no_grad():
        inputs[3][0, 0, 2] = -math.inf
    wide = [f64(x) for x in inputs]
    exact, _ = attend(*wide[:3], bias=wide[3], visible=torch.ones(5, 7).tril().bool())
    out, d_out = layer(*inputs), randn(2, 5, 2, DIM)
    close(out, exact)
    wanted = torch.autograd.grad(exact, wide, d_out.cpu().double())
    for actual, gradient in zip(torch.autograd.grad(out, inputs, d_out), wanted, strict=True):
        close(actual, gradient)


def test_a_block_diagonal_mask_compiles_whole():
    q, k, v = randn(1, 4, 2, DIM), randn(1, 6, 2, DIM), randn(1, 6, 2, DIM)
    compiled = torch.compile(memory_efficient_attention, fullgraph=True, backend="aot_eager")
    close(compiled(q, k, v, blocks()), attend(q, k, v, visible=drawn(PICTURES[4][1]))[0])


def test_dropout_zeroes_a_share_of_the_weights_and_scales_the_rest():
    q = torch.zeros(1, 32, 2, DIM, dtype=torch.float16, device="cuda")
    identity = torch.eye(32, DIM, dtype=torch.float16, device="cuda")[None, :, None].expand_as(q)
    mask = masks.BlockDiagonalMask.from_seqlens([32])
    weights = memory_efficient_attention(q, q, identity, mask, p=0.5)[..., :32]
    assert weights.unique().tolist() == [0, 1 / 16]
    assert 0.45 < (weights == 0).float().mean() < 0.55


def test_what_cannot_be_served_is_refused_with_a_remedy():
    class Mine(ops.LowerTriangularMask):
        pass

    x = randn(1, 4, 2, DIM)
    for arguments, error, remedy in [
        ({"op": ("cutlassF", None)}, Unsupported, "pass op=None"),
        ({"output_dtype": torch.float32}, Unsupported, "mixed-out-dtype"),
        ({"attn_bias": Mine()}, Unsupported, "materialize"),
        ({"attn_bias": randn(2, 4, 4)}, InvalidArgument, "give it the query's 4"),
        ({"attn_bias": square_blocks()}, InvalidArgument, "a batch of 1 with 5"),
        ({"attn_bias": blocks()}, InvalidArgument, "a batch of 1 with 6"),
    ]:
        with pytest.raises(error, match=remedy):
            memory_efficient_attention(x, x, x, **arguments)
    with pytest.raises(InvalidArgument, match="window_size of at least 1"):
        blocks().make_local_attention(0)
    with pytest.raises(InvalidArgument, match="one length for each sequence"):
        masks.BlockDiagonalMask.from_seqlens([1, 2], [3])
    with pytest.raises(InvalidArgument, match="kv_padding must be at least"):
        masks.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5])
