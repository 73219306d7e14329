"""The truth: transformers in one fp32 process, one sequence at a time."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlcore.formats.transformers_model import by_stored_names
from tests.support import formulas

TOLERANCE = 1e-4


def load(folder, kind=None):
    is_classifier = "ForSequenceClassification" in (folder / "config.json").read_text()
    kind = kind or (AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def gradients(model):
    return by_stored_names({name: weight.grad for name, weight in model.named_parameters()})


def token_logprobs(model, prompt_ids, response_ids, temperature=1.0, vocab=None):
    """The log-prob of each response token, and the entropy where it was drawn."""
    return _logprobs(model, prompt_ids, response_ids, temperature, vocab, None)[:2]


def logprobs_within_support(model, prompt_ids, trajectory, temperature=1.0, vocab=None):
    """Each token's log-prob within its support, the entropy, and its log-prob over the whole vocabulary."""
    return _logprobs(model, prompt_ids, trajectory.ids, temperature, vocab, trajectory.support)


def _logprobs(model, prompt_ids, response_ids, temperature, vocab, support):
    ids = torch.tensor([*prompt_ids, *response_ids], dtype=torch.int64)
    logits = model(ids[None], use_cache=False).logits[0, len(prompt_ids) - 1 : -1, :vocab]
    # Over a real vocabulary, PyTorch's fp32 log_softmax alone puts the gradients off by more than the tolerance.
    everything = (logits.double() / temperature).log_softmax(-1)
    logprobs = everything.gather(1, ids[len(prompt_ids) :, None])[:, 0]
    within, others = list(logprobs), iter(support.others.tolist() if support else [])
    for place, size in enumerate(support.sizes.tolist() if support else []):
        if size:
            members = [int(response_ids[place]), *(next(others) for _ in range(size - 1))]
            within[place] = everything[place, members].log_softmax(0)[0]
    within = torch.stack(within) if support else logprobs
    return within.float(), -(everything.exp() * everything).sum(-1).float(), logprobs.float()


def token_values(model, prompt_ids, response_ids):
    hidden = model.base_model(torch.tensor([[*prompt_ids, *response_ids]], dtype=torch.int64)).last_hidden_state
    return model.score(hidden[0, len(prompt_ids) - 1 : -1])[:, 0]


def calls_of(prompt_ids, trajectory):
    """For each call of the model, the context that it was given, and the indices of the tokens that it drew."""
    follows = {start: parent for start, parent in trajectory.forks}
    own, calls = [index for index, is_own in enumerate(trajectory.mask) if is_own], []
    for length in trajectory.turn_lengths:
        drawn, own = own[:length], own[length:]
        context, index = [], follows.get(drawn[0], drawn[0] - 1)
        while index is not None and index >= 0:
            context.append(int(trajectory.ids[index]))
            index = follows.get(index, index - 1)
        prompt = [] if index is None else prompt_ids[: len(prompt_ids) + index + 1].tolist()
        calls.append((prompt + context[::-1], drawn))
    return calls


def chain_numbers(trajectory):
    """For each token, which chain it is in. The first token that follows another goes on with its chain."""
    follows, numbers, followed = {start: parent for start, parent in trajectory.forks}, [], set()
    for index in range(len(trajectory.ids)):
        parent = follows.get(index, index - 1)
        numbers.append(index if parent is None or parent < 0 or parent in followed else numbers[parent])
        followed.add(parent)
    return numbers


def sample_outputs(model, prompt_ids, trajectory, objective="reinforcement", temperature=1.0, vocab=None):
    """Each token's log-prob or value, its entropy and its full log-prob. A tree runs call by call."""

    def outputs(context, ids, support):
        if objective == "value":
            return (token_values(model, context, ids),) * 3
        return _logprobs(model, context, ids, temperature, vocab, support)

    if not trajectory.forks and len(prompt_ids):
        return outputs(prompt_ids, trajectory.ids, trajectory.support)
    columns = torch.zeros(3, len(trajectory.ids))
    for context, drawn in calls_of(prompt_ids, trajectory):
        support = trajectory.support and trajectory.support.where(np.isin(np.arange(len(trajectory.ids)), drawn))
        columns[:, drawn] = torch.stack(outputs(context, trajectory.ids[drawn], support))
    return columns.unbind()


def backward(model, groups, recipe, objective="reinforcement", vocab=None):
    """Leaves the gradients in the model. Returns its log-probs or values by sample key, and some metrics."""
    temperature = recipe.rollout.temperature if objective == "reinforcement" else 1.0
    replies, outputs = [], {}
    for group in groups:
        for sample in group.samples:
            drawn = sample.trajectory
            new, entropy, full = sample_outputs(model, group.prompt_ids, drawn, objective, temperature, vocab)
            outputs[sample.key] = new.detach().numpy() * drawn.mask
            replies.append(
                formulas.tokens_of(sample, new.double(), entropy.double(), full.double(), chain_numbers(drawn))
            )
    loss, metrics = getattr(formulas, f"{objective}_loss")([reply for reply in replies if reply], recipe)
    loss.backward()
    return outputs, metrics | {"loss": loss.item()}


def assert_close(actual, expected, name, scale=None):
    """Within 1e-4 of the largest value of the whole tensor."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, name
    gap = np.abs(actual - expected).max()
    scale = np.abs(expected).max() if scale is None else scale
    assert gap <= TOLERANCE * scale, f"{name} is off by {gap:.3g}, and its largest value is {scale:.3g}"
