"""The delta rule, token by token, in place of the three kernels that vLLM builds only for AVX-512.

With it, all the rest of vLLM's own Qwen3-Next and Qwen3.5 runs on any CPU: the loaders, the projections, the
convolution, the attention, the experts and the cache.
"""

from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.nn import functional

from rlcore.layers.gated_delta_net.kind import GatedDeltaNet


def _gates(A_log, a, b, dt_bias):
    return (-A_log.exp() * functional.softplus(a + dt_bias))[None], b.sigmoid()[None]


def _scan(query, key, value, g, beta, initial_state, initial_state_indices, cu_seqlens, **options):
    assert options.get("checkpoint_offsets") is None or not options["checkpoint_offsets"].any()
    query, key = (x[0] * (x[0].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[1], 1).unsqueeze(2) for x in (query, key))
    output = torch.empty_like(value)
    for slot, ends in zip(initial_state_indices.tolist(), pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot]
        for at in range(*ends):
            state *= g[0, at, :, None, None].exp()
            state += key[at].mT * beta[0, at, :, None, None] * (value[0, at, :, None] - key[at] @ state)
            output[0, at] = (query[at] @ state)[:, 0] * key.shape[-1] ** -0.5
    return output, None


def _step(A_log, dt_bias, q, k, v, a, b, initial_state_source, **options):
    return _scan(q, k, v, *_gates(A_log, a, b, dt_bias), initial_state_source, **options)[0].transpose(0, 1)


@contextmanager
def with_the_missing_kernels():
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    def core_in_any_dtype(mixed, b, a, output, name):
        context, name = get_forward_context(), gdn_attention._resolve_layer_name(name)
        if context.attn_metadata:
            layer = context.no_compile_layers[name]
            gdn_attention._cpu_gdn_attention_nonspec(layer, context.attn_metadata[name], mixed, b, a, output)

    gdn_attention.register_cpu_gdn_attention_ops()
    with ExitStack() as patches:
        for owner, name, value in [
            (gdn_attention.ops, "fused_gdn_gating_cpu", _gates),
            (gdn_attention.ops, "chunk_gated_delta_rule_cpu", _scan),
            (gdn_attention.ops, "fused_sigmoid_gating_delta_rule_update_cpu", _step),
            (torch.ops.vllm, "cpu_gdn_attention_core", core_in_any_dtype),
            (torch.cpu, "_is_avx512_bf16_supported", lambda: False),
            (GatedDeltaNet, "vllm_cpu_obstacle", lambda _: None),
        ]:
            patches.enter_context(patch.object(owner, name, value, create=True))
        yield
