"""Making vLLM's latent attention compute what transformers' does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def overriding_latent_attention(eps: float, pairs_neighbours: bool) -> Iterator[None]:
    """vLLM's DeepSeek norms the latents with `rms_norm_eps`, and ignores `rope_interleave`."""
    from vllm.model_executor.models import deepseek_v2

    build_layer, get_rope = deepseek_v2.DeepseekV2DecoderLayer.__init__, deepseek_v2.get_rope

    def with_eps(layer: Any, *args: Any, **kwargs: Any) -> None:
        build_layer(layer, *args, **kwargs)
        for name, module in layer.self_attn.named_children():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = eps

    def with_pairs(*args: Any, **kwargs: Any) -> Any:
        return get_rope(*args, **kwargs | {"is_neox_style": not pairs_neighbours})

    with (
        patch.object(deepseek_v2.DeepseekV2DecoderLayer, "__init__", with_eps),
        patch.object(deepseek_v2, "get_rope", with_pairs),
    ):
        yield
