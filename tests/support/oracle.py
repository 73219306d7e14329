"""The truth: transformers in one fp32 process, one sequence at a time."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-4


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def token_logprobs(model, prompt_ids, response_ids, temperature=1.0, vocab=None):
    """The log-prob of each response token, and the entropy where it was drawn."""
    ids = torch.tensor([*prompt_ids, *response_ids], dtype=torch.int64)
    logits = model(ids[None]).logits[0, len(prompt_ids) - 1 : -1, :vocab]
    everything = (logits / temperature).log_softmax(-1)
    return everything.gather(1, ids[len(prompt_ids) :, None])[:, 0], -(everything.exp() * everything).sum(-1)


def grpo_backward(model, groups, *, temperature=1.0, kl_coef=0.0, vocab=None):
    """Leaves the gradients in the model. Returns the log-probs by sample key, the loss and the mean entropy."""
    count = sum(group.scored_tokens for group in groups)
    logprobs, loss, entropy = {}, 0.0, 0.0
    for group in groups:
        for sample in group.samples:
            new, entropies = token_logprobs(model, group.prompt_ids, sample.trajectory.ids, temperature, vocab)
            old = new.detach() if sample.old_logprobs is None else torch.tensor(sample.old_logprobs)
            ratio, advantage = (new - old).exp(), torch.tensor(sample.advantages)
            terms = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            if kl_coef:
                gap = torch.tensor(sample.reference_logprobs) - new
                terms = terms + kl_coef * (gap.exp() - gap - 1)
            mask = torch.tensor(sample.trajectory.mask)
            (terms[mask].sum() / count).backward()
            logprobs[sample.key] = (new.detach() * mask).numpy()
            loss += terms[mask].sum().item() / count
            entropy += entropies[mask].sum().item() / count
    return logprobs, loss, entropy


def assert_close(actual, expected, name, scale=None):
    """Within 1e-4 of the largest value of the whole tensor."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    gap = np.abs(actual - expected).max()
    scale = np.abs(expected).max() if scale is None else scale
    assert gap <= TOLERANCE * scale, f"{name} is off by {gap:.3g}, and its largest value is {scale:.3g}"
