"""The model as transformers runs it, in fp32 on the CPU: what `rlcore verify` takes for the truth."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlcore.core.errors import UserError
from rlcore.core.trajectory import TokenIds, TokenValues


def check_that_transformers_knows(config: dict[str, Any], trust_remote_code: bool) -> None:
    from transformers import CONFIG_MAPPING

    if config["model_type"] in CONFIG_MAPPING:
        return
    if "auto_map" not in config:
        raise UserError(f"transformers does not know model_type={config['model_type']!r}, so it cannot be compared")
    if not trust_remote_code:
        raise UserError("transformers needs this model's own code; if you trust it, add model.trust_remote_code=true")


class TransformersModel:
    def __init__(self, folder: Path, usable_vocab: int, trust_remote_code: bool) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
        self._usable_vocab = usable_vocab

    @torch.no_grad()
    def logprobs(self, prompt: TokenIds, reply: TokenIds, temperature: float) -> TokenValues:
        ids = torch.from_numpy(np.concatenate([prompt, reply])).long()
        logits = self._model(ids[None]).logits[0, len(prompt) - 1 : -1, : self._usable_vocab]
        values: TokenValues = (logits / temperature).log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].numpy()
        return values

    @torch.no_grad()
    def layer_outputs(self, ids: TokenIds) -> list[TokenValues]:
        """[tokens, hidden] after the embedding and after each layer. transformers' own list has the last one normed."""
        outputs: list[TokenValues] = []
        modules = [self._model.get_input_embeddings(), *self._model.get_decoder().layers]
        hooks = [each.register_forward_hook(lambda *call: outputs.append(call[2][0].numpy())) for each in modules]
        self._model(torch.from_numpy(ids).long()[None])
        for hook in hooks:
            hook.remove()
        return outputs
