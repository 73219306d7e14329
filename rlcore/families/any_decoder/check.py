"""The check at the start of a run: which ways of running a model give the results of its plain forward pass.

It runs in fp32 on a miniature with random weights, so it takes seconds for any model, and the planner knows its result.
"""

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlcore.core.forest import Forest
from rlcore.families.any_decoder import attention
from rlcore.families.any_decoder.building import (
    Unsupported,
    body_of,
    build,
    described,
    multimodal_class,
    refused_if_failing,
)
from rlcore.families.any_decoder.forward import LoneSequence, hidden_states, logit_scaling, packed_hidden_states
from rlcore.families.any_decoder.shrinking import randomize, shrunk
from rlcore.families.any_decoder.weight_reads import weight_read_outside_its_layer
from rlcore.kernels.cases import Scoring
from rlcore.kernels.passes import Passes, passes_for

_VOCAB, _REACH = 96, 6
_PROMPT, _REPLY = 9, 8  # tokens
_TOLERANCE = 2e-4  # of the largest value
_MOST_WEIGHTS = 400_000_000


class AttentionCall(NamedTuple):
    """What one layer of the miniature gave the attention function. Its width is the real model's."""

    width: int
    is_grouped: bool  # several query heads share each key
    has_window: bool
    is_fused: bool


@dataclass(frozen=True)
class Findings:
    heads: int  # of the miniature
    attention: str  # transformers' name for the one to build the module with
    why_alone: str | None  # why each sequence must run by itself; None if they can share a pack
    calls: tuple[AttentionCall, ...]  # of a pass over a pack
    uses_cache: bool  # a sequence that runs alone can be decoded with transformers' cache
    linears: frozenset[str]  # the `pattern_of` each module in the layers that is called as a plain linear layer
    takes_value_head: bool  # the decoder's output is as wide as the head's input
    read_outside: str | None  # a layer's weight that is read while that layer does not run


def pattern_of(name: str) -> str:
    """The same for a module in each layer and each expert."""
    return re.sub(r"\.\d+(?=\.|$)", ".#", name)


def check_model(kind: Any, config: Any, outer_config: Any) -> Findings:
    """`config` is the text model's. `outer_config` is that of the multimodal model around it, or the same."""
    paths = _paths(min(_VOCAB, config.vocab_size))
    heads, plain = _miniature(kind, config, paths[0])
    with refused_if_failing("its forward pass fails in rlcore's start-up check"), torch.no_grad():
        expected = [hidden_states(plain, ids) for ids in paths]
        logits = [plain(input_ids=ids[None], use_cache=False).logits[0] for ids in paths]
        if not all(_agree(hidden_states(plain, paths[0][:end]), expected[0][:end]) for end in (_PROMPT, -1)):
            raise Unsupported(
                "it is not causal: a token's logits depend on the tokens after it, or the small copy that rlcore "
                "tests magnifies rounding so much that they seem to"
            )
        _check_head(plain, expected[0], logits[0])
        if outer_config is not config:
            _check_text_model(outer_config, plain, paths[0], logits[0])
        linears = _called_linears(plain, paths[0])
        read_outside = weight_read_outside_its_layer(plain, paths[0])
        takes_value_head = hidden_states(body_of(plain)[1], paths[0]).shape == expected[0].shape
    with refused_if_failing("its backward pass fails in rlcore's start-up check"), torch.enable_grad():
        nudge = torch.zeros(len(paths[0]), 1, requires_grad=True)
        with _nudged(plain, nudge):
            torch.autograd.grad(hidden_states(plain, paths[0]).sum(), nudge)
    calls: list[AttentionCall] = []
    why_alone = _obstacle_to_packing(plain, paths, expected, calls)
    if not why_alone:
        return Findings(heads, attention.FOREST, None, tuple(calls), True, linears, takes_value_head, read_outside)
    is_sdpa_right = _holds(lambda: _agree(hidden_states(_rebuilt(plain, "sdpa"), paths[0]), expected[0]))
    name = "sdpa" if is_sdpa_right else "eager"
    uses_cache = _holds(lambda: _decodes_right(_rebuilt(plain, name), paths, logits))
    return Findings(heads, name, why_alone, (), uses_cache, linears, takes_value_head, read_outside)


def _paths(vocab: int) -> list[Tensor]:
    """Two replies to one prompt, and a sequence that shares nothing with them."""
    ids = torch.from_numpy(np.random.default_rng(0).permutation(_VOCAB) % (vocab - 3) + 3)
    prompt, first, second, other = ids[: 2 * _PROMPT + 2 * _REPLY].split([_PROMPT, _REPLY, _REPLY, _PROMPT])
    first[::2] = prompt[1]  # a model that selects among equal keys breaks their ties by the sequence's length
    return [torch.cat([prompt, first]), torch.cat([prompt, second]), other]


def _miniature(kind: Any, config: Any, ids: Tensor) -> tuple[int, Any]:
    """With the fewest heads that the model accepts."""
    problem = ""
    for heads in (2, 4, 8):
        try:
            small = type(config).from_dict(shrunk(config.to_dict(), heads, _VOCAB, _REACH))
            module = build(kind, small, "eager", torch.float32, "cpu")
            if (weights := module.num_parameters()) > _MOST_WEIGHTS:
                problem = problem or f"it still has {weights:,} weights"
                break
            randomize(module)
            with torch.no_grad():
                if module(input_ids=ids[None], use_cache=False).logits.isfinite().all():
                    return heads, module
            problem = problem or "its logits are not finite"
        except Exception as error:  # a model's own code can raise anything
            problem = problem or described(error)
    raise Unsupported(f"rlcore's start-up check cannot run a small copy of it on a text: {problem}")


def _rebuilt(module: Any, attention_name: str) -> Any:
    """With the same weights. Some models choose their attention only while they are built."""
    other = build(type(module), module.config, attention_name, torch.float32, "cpu")
    other.load_state_dict(module.state_dict(), assign=True)
    return other


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _holds(claim: Callable[[], bool]) -> bool:
    try:
        with torch.no_grad():
            return claim()
    except Exception:  # then the slower way is taken, which the plain forward pass has shown to work
        return False


def _nudged(module: Any, nudge: Tensor) -> AbstractContextManager[object]:
    """The gradient of `nudge` [tokens, 1] then shows which tokens a result depends on."""
    hook: AbstractContextManager[object]
    hook = module.get_input_embeddings().register_forward_hook(lambda *call: call[2] * (1 + nudge))
    return hook


def _check_head(module: Any, hidden: Tensor, logits: Tensor) -> None:
    head, scaling = module.get_output_embeddings(), logit_scaling(module, attention.over(Forest.of([])))
    if not _agree(scaling(functional.linear(hidden, head.weight, head.bias)), logits):
        raise Unsupported("its head is not one linear layer")


def _check_text_model(outer_config: Any, text_model: Any, ids: Tensor, logits: Tensor) -> None:
    """The multimodal model, with the miniature as its text model, must add nothing to a text."""
    kind, outer_config = multimodal_class(outer_config), copy.deepcopy(outer_config)
    if kind is type(text_model):
        return
    outer_config.text_config = text_model.config
    outer, body = build(kind, outer_config, "eager", torch.float32, "meta"), body_of(text_model)[1]
    for name, module in list(outer.named_modules()):
        if type(module) is type(body):
            outer.set_submodule(name, body)
    outer.set_output_embeddings(text_model.get_output_embeddings())
    if not _agree(outer(input_ids=ids[None], use_cache=False).logits[0], logits):
        raise Unsupported("it gives a text other logits than its text model does alone")


def _called_linears(module: Any, ids: Tensor) -> frozenset[str]:
    """An adapter has no effect on a module whose weight is used without a call, as that of many routers is."""
    from transformers.pytorch_utils import Conv1D

    names = {each: name for name, each in module.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    called = set()

    def record(linear: Any, arguments: tuple[Tensor, ...], output: object) -> None:
        weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
        fits = len(arguments) == 1 and arguments[0].numel() and arguments[0].shape[-1] == weight.shape[1]
        if fits and isinstance(output, Tensor) and _agree(output, functional.linear(arguments[0], weight, linear.bias)):
            called.add(pattern_of(names[linear]))

    with ExitStack() as hooks:
        for linear in names:
            hooks.enter_context(linear.register_forward_hook(record))
        hidden_states(module, ids)
    return frozenset(name for name in called if "#" in name)  # as in a family, only those inside the layers


def _obstacle_to_packing(
    plain: Any, paths: list[Tensor], expected: list[Tensor], calls: list[AttentionCall]
) -> str | None:
    """Adds to `calls` what the attention function is given."""
    forest = Forest.of([ids.numpy().astype(np.int32) for ids in paths])
    ids, positions = torch.from_numpy(forest.ids).long(), torch.from_numpy(forest.positions)
    places = [torch.from_numpy(forest.path_to(segment)) for segment in forest.last_segments]
    nudge = torch.zeros(len(ids), 1, requires_grad=True)

    def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, passes: Passes) -> Tensor:
        is_fused = attention.has_fused_form(query.shape[2], scoring) and passes is passes_for(query)  # no sinks
        calls.append(AttentionCall(query.shape[2], key.shape[1] < query.shape[1], bool(scoring.window), is_fused))
        return passes.attend(query, key, value, forest, scoring)

    if not plain._can_set_attn_implementation():
        return "its layers do not use transformers' attention interface"
    try:
        attention.register()
        module = _rebuilt(plain, attention.FOREST).requires_grad_(False)
        with torch.enable_grad(), _nudged(module, nudge):
            hidden = packed_hidden_states(module, ids, positions, attend)
            (influence,) = torch.autograd.grad(hidden[places[1]].sin().sum(), nudge)
    except attention.NotPackable as reason:
        return str(reason)
    except Exception as error:  # a model's own code can raise anything
        return f"its forward pass fails on packed sequences, with {described(error)}"
    # However faint a leak is in the miniature, the gradient shows it: without one, it is exactly 0.
    if influence.index_fill(0, places[1], 0).any():
        return "its layers carry state from one packed sequence into the next"
    if not all(_agree(hidden.detach()[own], truth) for own, truth in zip(places, expected, strict=True)):
        return "packed sequences give it other results than its plain forward pass"
    return None


def _decodes_right(module: Any, paths: list[Tensor], logits: list[Tensor]) -> bool:
    """The two replies take turns, as they do in the engine. That shows a state that the module itself keeps."""
    prompt = LoneSequence.of(module, paths[0][:_PROMPT], uses_cache=True)
    replies = [prompt.branch(), prompt.branch()]
    for position in range(_PROMPT, _PROMPT + _REPLY):
        for reply, ids, expected in zip(replies, paths, logits, strict=False):
            reply.extend(ids[position : position + 1])
            if not reply.cache or not _agree(reply.logits, expected[position]):
                return False
    return True
