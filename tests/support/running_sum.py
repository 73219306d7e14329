"""A kind of layer that rlcore does not have: a decaying sum over the tokens so far, kept as a recurrent state."""

from dataclasses import dataclass, replace

import torch

from rlcore.families import read_decoder
from rlcore.layers.decoding import Prefill
from rlcore.layers.kind import Activations, CacheShape, Mixer, SplitSize
from rlcore.layers.tensors import LAYERS, column_parallel_rules, row_parallel_rules

IN, OUT = LAYERS + "self_attention.in_proj", LAYERS + "self_attention.out_proj"
WIDTH, DECAY = 26, 0.7


def declare(config):
    """A Llama without biases, whose `layer_types` mark the layers that have no attention."""
    config.ignore(["architectures", "attention_bias", "mlp_bias", "pretraining_tp"])
    model, types = read_decoder(config), config.take("layer_types", list)
    mixer = RunningSum(hidden=model.hidden, width=WIDTH)
    return replace(model, mixers={layer: mixer for layer, name in enumerate(types) if name == mixer.layer_type})


def scan(values, state):
    """The state after each of `values`."""
    return torch.stack([state := DECAY * state + value for value in values])


def along_forest(values, forest):
    """The states of each segment, which go on from its parent's last."""
    sums = []
    for tokens, parent, *_ in forest.segments:
        sums.append(scan(values[tokens.start : tokens.stop], 0 if parent is None else sums[parent][-1]))
    return sums


@dataclass(frozen=True, kw_only=True)
class RunningSum(Mixer):
    norm_key = IN + ".layer_norm_weight"
    layer_type = "linear_attention"

    width: int

    def tensors(self):
        yield from column_parallel_rules(IN, {"self_attn.in_proj": self.width}, self.hidden)
        yield from row_parallel_rules(OUT, "self_attn.out_proj", self.hidden, self.width)

    def split_sizes(self):
        return [SplitSize("tp", self.width, "summed channels")]

    def flops(self, tokens, attended):
        return 4 * tokens * self.hidden * self.width

    def gpu_activations(self, batch):
        return Activations(batch.tokens * batch.itemsize * self.width / batch.layout.tp)

    def cache_shape(self, tp=1):
        return CacheShape(per_sequence=(self.width // tp,))

    def megatron_spec(self, modules):
        from megatron.core.transformer import MegatronModule
        from megatron.core.transformer.spec_utils import ModuleSpec

        from rlcore.layers.training import SublayerSpec

        kind = self

        class Module(MegatronModule):
            def __init__(self, config, **_):
                super().__init__(config)
                shared = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True}
                self.in_proj = modules.column(kind.hidden, kind.width, gather_output=False, **shared)
                self.out_proj = modules.row(kind.width, kind.hidden, input_is_parallel=True, **shared)

            def forward(self, hidden, *, packed_seq_params, **_):
                return self.out_proj(torch.cat(along_forest(self.in_proj(hidden)[0], packed_seq_params.forest)))

        return SublayerSpec(modules.norm_before_column, ModuleSpec(Module))

    def decoder(self, weights):
        project_in, project_out, layer = weights.linear(IN), weights.linear(OUT), weights.layer

        def forward(hidden, step):
            values, prompts = project_in(hidden), step.prompts[layer].states
            if isinstance(step, Prefill):
                sums = along_forest(values, step.forest)
                prompts[list(step.rows)] = torch.stack([sums[segment][-1] for segment in step.forest.last_segments])
                return project_out(torch.cat(sums))
            states = step.replies[layer].states[: len(hidden)]
            has_joined = torch.tensor(step.reply_lengths, device=hidden.device)[:, None] == 0
            states.copy_(DECAY * torch.where(has_joined, prompts[step.prompt_rows], states) + values)
            return project_out(states)

        return forward


class Reference(torch.nn.Module):
    """The same in place of a transformers model's attention."""

    def __init__(self, hidden):
        super().__init__()
        self.in_proj = torch.nn.Linear(hidden, WIDTH, bias=False)
        self.out_proj = torch.nn.Linear(WIDTH, hidden, bias=False)

    def forward(self, hidden_states, **_):
        return self.out_proj(scan(self.in_proj(hidden_states)[0], 0))[None], None
