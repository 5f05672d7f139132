"""The operators of attention's forward and backward passes."""

import threading

import torch
from torch import Tensor

from ._calls import Call, call_for
from ._encode import BETWEEN, Values
from ._library import define
from ._remedies import Job, Refusal

_OPTIONS = "float? scale, str options, Tensor[] tensors, float[] reals, SymInt[] integers"
_CALL = f"Tensor q, Tensor k, Tensor v, {_OPTIONS}"
_generator_lock = threading.Lock()


def draw(q: Tensor) -> Tensor:
    """A seed and an offset for dropout from the device's generator, on the device."""
    state = q.new_empty(2, dtype=torch.int64)
    if not q.is_cuda:  # It is refused in a moment.
        return state
    with torch.cuda.device(q.device), _generator_lock:
        if torch.cuda.is_current_stream_capturing():
            # Only PyTorch's own kernels can read where the generator stands at a replay.
            return state.random_()
        generator = torch.cuda.default_generators[q.get_device()]
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + 4)
    # A copy from the host may wait for the stream.
    state.fill_(seed - 2**64 if seed >= 2**63 else seed)[1:].fill_(offset)
    return state


def _seeded(text: str, values: Values, state: Tensor) -> tuple[str, Values]:
    return f"{text}{BETWEEN}dropout_state:tensor", ([*values[0], state], values[1], values[2])


def _forward(
    call: Call, text: str, heads: list[Tensor], scale: float | None, values: Values
) -> list[Tensor]:
    """Writes the last of `heads`, and returns the statistics and any seed that it drew."""
    statistics = call.statistics(heads[0])
    if call.needs_seed:
        state = draw(heads[0])
        text, values = _seeded(text, values, state)
        Job("forward", text, heads, scale, values, statistics).run()
        return [*statistics, state]
    try:
        call.native.forward(heads, scale, values, statistics)
        return statistics
    except Refusal:
        pass
    Job("forward", text, heads, scale, values, statistics).run()
    return statistics


def run_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    text: str,
    tensors: list[Tensor],
    reals: list[float],
    integers: list[int],
) -> list[Tensor]:
    call = call_for(text)
    out = call.output(q, v)
    return [out, *_forward(call, text, [q, k, v, out], scale, (tensors, reals, integers))]


def _attend_fake(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, text: str, *values: object
) -> list[Tensor]:
    call = call_for(text)
    state = [q.new_empty(2, dtype=torch.int64)] if call.needs_seed else []
    return [call.output(q, v), *call.statistics(q), *state]


def _two_statistics(call: Call, q: Tensor, results: list[Tensor]) -> tuple[Tensor, Tensor]:
    """PyTorch cannot compile an operator that both writes an argument and returns a list."""
    found = results[: call.gives_lse + call.gives_max_logit]
    first, second = found + [q.new_empty(0) for _ in range(2 - len(found))]
    return first, second


def run_attend_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    text: str,
    tensors: list[Tensor],
    reals: list[float],
    integers: list[int],
) -> tuple[Tensor, Tensor]:
    call = call_for(text)
    torch.autograd.graph.increment_version(out)
    results = _forward(call, text, [q, k, v, out], scale, (tensors, reals, integers))
    return _two_statistics(call, q, results)


def _attend_into_fake(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float | None, text: str, *values: object
) -> tuple[Tensor, Tensor]:
    call = call_for(text)
    return _two_statistics(call, q, call.statistics(q))


def run_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    text: str,
    tensors: list[Tensor],
    reals: list[float],
    integers: list[int],
    d_lse: Tensor | None = None,
) -> list[Tensor]:
    gradients = _backward_fake(d_out, out, lse, state, q, k, v, scale, text, tensors)
    values = tensors, reals, integers
    if state is not None:
        text, values = _seeded(text, values, state)
    if 0 in d_out.stride():
        # As after a sum. Hopper would leave rows that repeat to a slower family than the forward
        # pass's, which any tiles that were kept do not fit.
        d_out = d_out.contiguous()
    heads = [q, k, v, out, d_out, *gradients[:3]]
    others = dict(zip(call_for(text).learnt, gradients[3:], strict=True))
    rest = [lse, d_lse, others.get("sinks"), others.get("bias")]
    Job("backward", text, heads, scale, values, rest).run()
    return gradients


def _backward_fake(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    text: str,
    tensors: list[Tensor],
    *rest: object,
) -> list[Tensor]:
    call = call_for(text)
    named = dict(zip(call.tensor_names, tensors, strict=False))
    gradients = [call.gradient(q), call.gradient(k), call.gradient(v)]
    if "sinks" in call.learnt:
        gradients.append(named["sinks"].new_zeros(named["sinks"].shape))
    if "bias" in call.learnt:
        gradients.append(q.new_empty(named["bias"].shape))
    return gradients


# These give the output; the log-sum-exp and the highest logits, if the options ask for them; and
# the seed and offset of a dropout that was given none. The two differ only in that the second has
# an autograd rule, which costs time even in a call that needs no gradient.
attend, attend_for_training = (
    define(f"{name}({_CALL}) -> Tensor[]", run_attend, _attend_fake, may_draw_numbers=True)
    for name in ("attend", "attend_for_training")
)
attend_into = define(
    f"attend_into(Tensor(a!) out, {_CALL}) -> (Tensor, Tensor)",
    run_attend_into,
    _attend_into_fake,
    may_draw_numbers=True,
)
# It gives the gradients of Q, K and V, and then of what the call has `learnt`.
attend_backward = define(
    f"attend_backward(Tensor d_out, Tensor out, Tensor lse, Tensor? state, {_CALL}, "
    "Tensor? d_lse=None) -> Tensor[]",
    run_backward,
    _backward_fake,
)
