"""A tiny transformer learns with attn's kernels as it does with eager attention."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from attn_kernels import attention

STEPS, LAYERS, BATCH, TOKENS, WORDS = 20, 2, 2, 40, 12
WIDTH, HEADS, KV_HEADS, DIM = 32, 4, 2, 64
# How far any step's loss may be from eager attention's in f32: one rounding of 1 to f16.
TOLERANCE = torch.finfo(torch.float16).eps / 2


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norms = attend, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM, bias=False)
        self.out = nn.Linear(HEADS * DIM, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, DIM))
        x = x + self.out(self.attend(*heads.split([HEADS, KV_HEADS, KV_HEADS], 2)).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.randn(TOKENS, WIDTH))
        layers = [Layer(attend) for _ in range(LAYERS)]
        self.rest = nn.Sequential(*layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, text):
        return self.rest(self.words(text) + self.places)


def eager(q, k, v):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(DIM)
    scores = scores + torch.full((TOKENS, TOKENS), -math.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


@functools.cache
def losses(attend, device="cpu"):
    """Those of learning a text by heart. Unlike Adam, SGD shows a gradient of the wrong size."""
    torch.manual_seed(0)
    text = torch.randint(WORDS, (BATCH, TOKENS + 1)).to(device)
    model, found = Transformer(attend).to(device), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2 / (BATCH * TOKENS), momentum=0.9)
    for _ in range(STEPS):
        # The sum keeps the gradients within f16's normal range, as loss scaling does.
        logits = model(text[:, :-1]).flatten(0, 1)
        loss = functional.cross_entropy(logits, text[:, 1:].flatten(), reduction="sum")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item() / (BATCH * TOKENS))
    return torch.tensor(found)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"], ids=["l4", "h100"])
def test_the_loss_falls_as_under_eager_attention(device, deterministic):
    def attend(*qkv):
        halves = (x.half() for x in qkv)
        return attention(*halves, mask="causal", deterministic=deterministic).float()

    found, exact = losses(attend, device), losses(eager)
    print(f"{found[0]:.3f} to {found[-1]:.3f}, within {(found - exact).abs().max():.1e}")
    assert found[-1] < found[0] / 4
    assert (found - exact).abs().max() < TOLERANCE


@pytest.mark.parametrize("wrong", range(3), ids=["dq", "dk", "dv"])
def test_half_of_one_gradient_would_show_in_the_loss(wrong):
    def attend(*qkv):
        return eager(*((x + x.detach()) / 2 if at == wrong else x for at, x in enumerate(qkv)))

    assert (losses(attend) - losses(eager)).abs().max() > 10 * TOLERANCE
