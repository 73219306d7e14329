"""transformers' half of `gpu_update`: its own model with PyTorch's fused attention and fused AdamW.

Its weights, gradients and Adam's state are all bf16. That is its fastest setting, and less exact than rlcore's fp32.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rlcore.commands.proofs.random_work import Throughput, median_seconds
from rlcore.core.batch import TrainGroup
from rlcore.core.files import read_json
from rlcore.families.registry import read_architecture
from rlcore.trainer.peak_flops import peak_flops

MICROBATCH_TOKENS = 8192  # its whole fp32 logits leave no room for twice as many


class TransformersUpdate:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="sdpa")
        self._model.to(device).train()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-6, fused=True)
        self._architecture, self._device = read_architecture(read_json(folder / "config.json"), "config.json"), device

    def throughput(self, groups: list[TrainGroup], repeats: int) -> Throughput:
        """All samples have one length, so nothing is padded. Layers are recomputed only if memory runs out."""
        rows = [np.concatenate([group.prompt_ids, each.trajectory.ids]) for group in groups for each in group.samples]
        ids, reply = torch.from_numpy(np.stack(rows)).long().to(self._device), groups[0].samples[0].trajectory.scored
        self._model.gradient_checkpointing_disable()
        try:
            self._update(ids, reply)
        except torch.OutOfMemoryError:
            print("transformers has run out of memory, so it recomputes its layers")
            self._model.gradient_checkpointing_enable()
        norm, seconds = self._update(ids, reply), median_seconds(lambda: self._update(ids, reply), repeats)
        length, is_gpu = ids.shape[1], self._device.type == "cuda"
        flops = 3 * len(ids) * self._architecture.forward_flops(length, length * length // 2, reply)
        mfu = flops / seconds / peak_flops(self._device, torch.bfloat16, torch.get_num_threads())
        return Throughput(ids.numel() / seconds, mfu, torch.cuda.max_memory_allocated() / 2**30 if is_gpu else 0, norm)

    def _update(self, ids: torch.Tensor, reply: int) -> float:
        """The loss is the replies' mean log-prob, which costs no more than a policy gradient's."""
        self._optimizer.zero_grad()
        batches = ids.split(max(1, MICROBATCH_TOKENS // ids.shape[1]))
        for batch in batches:
            targets = batch[:, -reply:].contiguous()
            output = self._model(
                batch[:, :-1], labels=targets, shift_labels=targets, logits_to_keep=reply, use_cache=False
            )
            (output.loss / len(batches)).backward()
            del output
        norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        return float(norm)
