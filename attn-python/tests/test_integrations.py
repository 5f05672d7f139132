"""The hooks for transformers, diffusers, PyTorch's flash registry and ComfyUI.

A tiny random model on attn is compared with its own attention in f32 on the CPU. It may be twice as
far from that as its own attention is in f16.
"""

import copy
import runpy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers import FluxTransformer2DModel
from diffusers.models.attention_processor import Attention, AttnProcessor
from reference import attend, close, randn
from torch.nn import attention as registry
from torch.nn.attention.varlen import varlen_attn

from attn_kernels import FallbackWarning, InvalidArgument, Unsupported, _native
from attn_kernels import _operators as operators
from attn_kernels.integrations import comfyui, torch_flash
from attn_kernels.integrations import diffusers as diffusers_hook
from attn_kernels.integrations import transformers as transformers_hook

REGISTERED_BY_IMPORT = {
    *transformers.AttentionInterface(),
    *transformers.AttentionMaskInterface(),
    *registry.list_flash_attention_impls(),
}
TOKENS, LAYERS = 20, 2


@pytest.fixture
def launches(monkeypatch):
    """How many forward and backward passes the native module has run."""
    counts, call_for = Counter(), operators.call_for

    class Counting:
        def __init__(self, native):
            self.native = native

        def __getattr__(self, name):
            if name not in ("forward", "backward"):
                return getattr(self.native, name)

            def run(*arguments):
                getattr(self.native, name)(*arguments)
                counts[name] += 1

            return run

    call_for.cache_clear()
    monkeypatch.setattr(_native, "Call", lambda text, real=_native.Call: Counting(real(text)))
    yield counts
    call_for.cache_clear()


def error(actual, exact):
    return float((actual.detach().cpu().float() - exact.detach()).norm() / exact.detach().norm())


def matches(run, model, on_attn):
    """Compares the tensors that `run` gives for `on_attn` with those for `model`."""
    exact, own = run(model), run(copy.deepcopy(model).half())
    for actual, narrow, wanted in zip(run(on_attn), own, exact, strict=True):
        assert error(actual, wanted) < 2 * error(narrow, wanted) < 0.05


def test_importing_a_hook_activates_nothing():
    assert "attn" not in REGISTERED_BY_IMPORT
    assert registry.current_flash_attention_impl() is None


# transformers


def language_model(kind="llama", **settings):
    """A model with eager attention in f32 on the CPU, and the same on attn in f16."""
    transformers_hook.register()
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=50,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        initializer_range=0.15,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=None,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model = model.half().float().eval()
    on_attn = copy.deepcopy(model).half().cuda()
    on_attn.set_attn_implementation("attn")
    return model, on_attn


def padded_batch(side):
    mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [13], [4]])
    return torch.randint(1, 50, mask.shape), mask.flip(1) if side == "left" else mask


def logits(model, ids, **inputs):
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    return model(ids.to(model.device), use_cache=False, **inputs).logits.cpu()


@pytest.mark.parametrize("side", ["left", "right"])
def test_llama_trains_on_a_padded_batch(side, launches):
    ids, mask = padded_batch(side)

    def run(model):
        scores = logits(model, ids, attention_mask=mask)[mask]
        loss = F.cross_entropy(scores.float(), ids[mask], reduction="sum")
        return scores, *torch.autograd.grad(loss, list(model.parameters()))

    matches(run, *language_model())
    assert launches == {"forward": LAYERS, "backward": LAYERS}


def test_t5_trains_its_position_bias(launches):
    transformers_hook.register()
    sizes = {"vocab_size": 50, "d_model": 64, "d_ff": 64, "d_kv": 64, "num_heads": 2}
    model, on_attn = (
        transformers.T5EncoderModel(
            transformers.T5Config(num_layers=LAYERS, attn_implementation=name, **sizes)
        ).eval()
        for name in ("eager", "attn")
    )
    on_attn.load_state_dict(model.half().float().state_dict())
    ids, weights = torch.randint(50, (2, TOKENS)), torch.randn(2, TOKENS, 64)

    def run(model):
        states = model(ids.to(model.device)).last_hidden_state.cpu()
        table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
        return states, *torch.autograd.grad((states * weights).sum(), table)

    matches(run, model, on_attn.half().cuda())
    assert launches == {"forward": LAYERS, "backward": LAYERS}


@pytest.mark.parametrize(
    ("side", "cache"), [("left", "dynamic"), ("right", "dynamic"), ("left", "static")]
)
def test_llama_generates_from_a_padded_batch(side, cache, launches):
    ids, mask = padded_batch(side)

    def run(model):
        result = model.generate(
            ids.to(model.device),
            attention_mask=mask.long().to(model.device),
            max_new_tokens=3,
            do_sample=False,
            # Every model gets the same tokens, even where two logits are nearly tied.
            prefix_allowed_tokens_fn=lambda row, so_far: [row + len(so_far)],
            cache_implementation=cache,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.logits

    matches(run, *language_model())
    assert launches == {"forward": 3 * LAYERS}


@pytest.mark.parametrize("stated_by", ["position_ids", "lengths", "lengths and a mask"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(stated_by, launches):
    model, on_attn = language_model()
    ids, lengths = torch.randint(1, 50, (1, TOKENS)), [7, 1, 12]
    inputs = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if stated_by != "position_ids":
        bounds = torch.tensor([0, *lengths]).cumsum(0)
        # With any attention mask, transformers does not look at the positions.
        mask = torch.ones_like(ids) if stated_by == "lengths" else causal(TOKENS)[None, None]
        inputs.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, attention_mask=mask)

    def run(one):
        if one is on_attn:
            return [logits(one, ids, **inputs)]
        return [torch.cat([logits(one, part) for part in ids.split(lengths, 1)], 1)]

    matches(run, model, on_attn)
    assert launches == {"forward": LAYERS}


def causal(tokens):
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


@torch.no_grad()
def test_gemma2_keeps_its_window_softcap_and_scale(launches):
    ids, mask = padded_batch("left")
    models = language_model(
        "gemma2",
        layer_types=["sliding_attention"] * LAYERS,
        sliding_window=5,
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=16,
    )
    matches(lambda model: [logits(model, ids, attention_mask=mask)[mask]], *models)
    assert launches == {"forward": LAYERS}


def test_a_layer_without_a_mask_keeps_its_window_sinks_and_bias():
    transformers_hook.register()
    q, k, v = (randn(2, 2, tokens, 64) for tokens in (6, TOKENS, TOKENS))
    sinks, bias = randn(2), randn(1, 2, 6, TOKENS)
    out, weights = transformers.AttentionInterface()["attn"](
        torch.nn.Module(),
        *(q, k, v, None),
        is_causal=True,
        sliding_window=4,
        s_aux=sinks,
        position_bias=bias,
    )
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    close(out, attend(*tensors, visible=causal(TOKENS).triu(-3)[-6:], sinks=sinks, bias=bias)[0])
    assert weights is None


@pytest.mark.parametrize(("kind", "own"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_a_model_that_reads_its_mask_gets_the_one_it_was_written_for(kind, own):
    _, model = language_model(kind)
    mask = padded_batch("left")[1].cuda()
    arguments = (model.config, randn(*mask.shape, 64), mask, None)
    made = transformers.masking_utils.create_causal_mask(*arguments)
    model.set_attn_implementation(own)
    expected = transformers.masking_utils.create_causal_mask(*arguments)
    assert made.dtype == expected.dtype
    assert torch.equal(made, expected)


def test_what_a_fused_kernel_cannot_do_is_refused():
    _, model = language_model()
    ids = torch.ones(1, 4, dtype=torch.long, device="cuda")
    with pytest.raises(Unsupported, match="`output_attentions`.*eager"):
        model(ids, output_attentions=True)
    with pytest.raises(Unsupported, match="`head_mask`.*eager"):
        model(ids, head_mask=randn(2))
    model.set_attn_implementation("eager")
    model.config.output_attentions = True
    model.set_attn_implementation("attn")
    with pytest.raises(Unsupported, match="`output_attentions`"):
        model(ids)


def test_a_model_with_attention_code_of_its_own_is_refused():
    transformers_hook.register()
    config = transformers.BloomConfig(vocab_size=8, n_layer=1, attn_implementation="attn")
    with pytest.raises(Unsupported, match="AttentionInterface.*eager"):
        transformers.BloomModel(config)(torch.ones(1, 4, dtype=torch.long))


# diffusers


@pytest.fixture
def flux():
    """A model on the CPU, the same on the GPU, and a function that runs either."""
    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    model = model.half().float().eval()
    inputs = {
        "hidden_states": torch.randn(2, 30, 8),
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.randint(8, (30, 3)),
        "txt_ids": torch.zeros(7, 3),
    }

    @torch.no_grad()
    def run(one):
        """The output, and those of the attention modules, which the residuals would drown."""
        seen = []
        modules = [one.transformer_blocks[0].attn, one.single_transformer_blocks[0].attn]
        hooks = [m.register_forward_hook(lambda *call: seen.append(call[2][0])) for m in modules]
        out = one(**{name: x.half().to(one.device, one.dtype) for name, x in inputs.items()}).sample
        for hook in hooks:
            hook.remove()
        return [out, *seen]

    return model, copy.deepcopy(model).half().cuda(), run


def test_flux_runs_on_attn_until_it_is_disabled(flux, launches):
    model, on_attn, run = flux
    diffusers_hook.enable(on_attn)
    matches(run, model, on_attn)
    assert launches == {"forward": 2}
    diffusers_hook.disable(on_attn)
    matches(run, model, on_attn)
    assert launches == {"forward": 2}


def test_flux_is_quantised_only_when_asked(flux, launches):
    model, on_attn, run = flux
    errors = {}
    for mode in ("exact", "sage"):
        diffusers_hook.enable(on_attn, mode)
        errors[mode] = error(run(on_attn)[1], run(model)[1])
    assert 2 * errors["exact"] < errors["sage"] < 0.05
    assert launches == {"forward": 4}


def test_diffusers_says_when_attn_cannot_take_over():
    layer = Attention(64, heads=1, processor=AttnProcessor())
    with pytest.raises(InvalidArgument, match="exact, sage"):
        diffusers_hook.enable(layer, "fast")
    with pytest.raises(InvalidArgument, match="no module with an attention processor"):
        diffusers_hook.enable(torch.nn.Linear(1, 1))
    diffusers_hook.enable(layer)
    with pytest.warns(FallbackWarning, match="AttnProcessor did not call"):
        layer(torch.randn(1, 4, 64))


# PyTorch's flash registry


@pytest.fixture
def flash():
    torch_flash.register()
    registry.activate_flash_attention_impl("attn")
    with registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        yield
    if registry.current_flash_attention_impl():
        registry.restore_flash_attention_impl()


def assert_gradients(out, exact, leaves):
    d_out = randn(*out.shape)
    close(out, exact)
    expected = torch.autograd.grad(exact, leaves, d_out.cpu().double())
    for actual, wanted in zip(torch.autograd.grad(out, leaves, d_out), expected, strict=True):
        close(actual, wanted)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
class TestFlashRegistry:
    def test_sdpa_runs_on_attn_in_both_passes(self, flash, launches):
        leaves = [randn(2, heads, 40, 64, grad=True) for heads in (4, 2, 2)]
        out = F.scaled_dot_product_attention(*leaves, is_causal=True, scale=0.2, enable_gqa=True)
        exact, _ = attend(*(x.transpose(1, 2) for x in leaves), visible=causal(40), scale=0.2)
        assert_gradients(out, exact.transpose(1, 2), leaves)
        assert launches == {"forward": 1, "backward": 1}

    def test_varlen_runs_on_attn(self, flash, launches):
        q, k, v = (randn(TOKENS, 2, 64) for _ in range(3))
        bounds = torch.tensor([0, 7, TOKENS], dtype=torch.int32, device="cuda")
        out = varlen_attn(q, k, v, bounds, bounds, 13, 13, window_size=(-1, 0))
        visible = torch.block_diag(causal(7), causal(13))
        close(out, attend(q[None], k[None], v[None], visible=visible)[0][0])
        assert launches == {"forward": 1}

    def test_the_backward_operator_takes_the_gradient_of_the_lse(self, flash):
        leaves, d_lse = [randn(1, 8, 2, 64, grad=True) for _ in "qkv"], torch.randn(1, 2, 8)
        rest, aten = (None, None, 8, 8, 0.0, False), torch.ops.aten
        with torch.no_grad():
            out, lse, *state, _ = aten._flash_attention_forward(*leaves, *rest, False)
            found = aten._flash_attention_backward(
                out, *leaves, out, lse, *rest, *state, grad_logsumexp=d_lse.cuda()
            )
        wanted = torch.autograd.grad(attend(*leaves), leaves, [out.cpu().double(), d_lse.double()])
        for pair in zip(found, wanted, strict=True):
            close(*pair)

    def test_restoring_gives_pytorch_its_kernels_back(self, flash, launches):
        q = randn(1, 2, 8, 64)
        F.scaled_dot_product_attention(q, q, q)
        assert launches == {"forward": 1}
        registry.restore_flash_attention_impl()
        # PyTorch's own kernel cannot run on the simulator.
        with pytest.raises(RuntimeError, match="CUDA"):
            F.scaled_dot_product_attention(q, q, q)
        assert launches == {"forward": 1}

    def test_what_would_be_wrong_is_refused(self, flash):
        q = randn(1, 8, 2, 64, grad=True)
        arguments = (q, q, q, None, None, 8, 8, 0.0, False)
        with pytest.raises(Unsupported, match="return_debug_mask"):
            torch.ops.aten._flash_attention_forward(*arguments, True)
        with pytest.raises(Unsupported, match="gradients would be wrong"):
            slopes = randn(2, dtype=torch.float32)
            torch.ops.aten._flash_attention_forward(*arguments, False, alibi_slopes=slopes)


# ComfyUI


class ComfyModel:
    """What a node uses of ComfyUI's `ModelPatcher`, and how a layer reaches an override."""

    def __init__(self):
        self.model_options = {"transformer_options": {}}

    def clone(self):
        return copy.deepcopy(self)

    def attention(self, *arguments, **keywords):
        options = self.model_options["transformer_options"]
        keywords.update(transformer_options=options, _inside_attn_wrapper=True)
        return options["optimized_attention_override"](self.own, *arguments, **keywords)

    def own(self, *arguments, **keywords):
        return arguments, keywords


@pytest.fixture
def patch(tmp_path):
    """The node's function, found as ComfyUI finds it after the installation."""
    (tmp_path / "custom_nodes").mkdir()
    comfyui._install([str(tmp_path)])
    (file,) = (tmp_path / "custom_nodes").glob("*.py")
    (node,) = runpy.run_path(file)["NODE_CLASS_MAPPINGS"].values()
    sockets = node.INPUT_TYPES()["required"]
    assert node.RETURN_TYPES == sockets["model"] == ("MODEL",)
    default = sockets["mode"][1]["default"]
    return lambda model, mode=default: getattr(node(), node.FUNCTION)(model=model, mode=mode)[0]


def test_the_node_patches_a_clone_and_takes_both_layouts(patch, launches):
    original = ComfyModel()
    model = patch(original)
    assert original.model_options == {"transformer_options": {}}
    q, k, v = randn(2, 37, 4, 64), randn(2, 9, 2, 64), randn(2, 9, 2, 64)
    exact, _ = attend(q, k, v, scale=0.2)
    keywords = {"scale": 0.2, "enable_gqa": True}
    close(model.attention(*(x.flatten(2) for x in (q, k, v)), 4, **keywords), exact.flatten(2))
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    close(model.attention(*by_head, 4, skip_reshape=True, **keywords), exact.flatten(2))
    out = model.attention(*by_head, 4, skip_reshape=True, skip_output_reshape=True, **keywords)
    close(out, exact.transpose(1, 2))
    assert launches == {"forward": 3}


def test_a_mask_with_three_axes_is_one_for_each_image(patch):
    q, k, v = (randn(2, 37, 2, 64) for _ in range(3))
    mask = randn(2, 37, 37)
    out = patch(ComfyModel()).attention(*(x.flatten(2) for x in (q, k, v)), 2, mask=mask)
    close(out, attend(q, k, v, bias=mask[:, None])[0].flatten(2))


def test_a_layer_may_refuse_quantisation(patch):
    model = patch(ComfyModel(), "sage")
    q, k, v = (randn(2, 37, 2, 64) for _ in range(3))
    arguments, exact = (*(x.flatten(2) for x in (q, k, v)), 2), attend(q, k, v)[0].flatten(2)
    assert 0.005 < error(model.attention(*arguments), exact) < 0.05
    close(model.attention(*arguments, low_precision_attention=False), exact)
    close(model.attention(*arguments, attn_precision=torch.float32), exact)


def test_an_unknown_keyword_leaves_the_call_to_comfyui(patch, launches):
    q = randn(1, 4, 64)
    with pytest.warns(FallbackWarning, match="ComfyUI's novelty"):
        arguments, keywords = patch(ComfyModel()).attention(q, q, q, 1, novelty=3)
    assert arguments[0] is q and keywords["novelty"] == 3
    assert not launches


def test_the_node_is_installed_only_into_comfyui(tmp_path, capsys):
    with pytest.raises(SystemExit):
        comfyui._install([str(tmp_path)])
    assert "give ComfyUI's folder" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
