"""transformers' own modules in the trainer and the built-in engine, against their plain forward pass."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel

from rlcore.planning.any_decoder import AnyDecoderPassMemory
from rlcore.planning.workload import Microbatches, Workload
from tests.support import oracle
from tests.support.any_decoder import (
    FORCED,
    assert_engine_matches,
    assert_trainer_matches,
    draw,
    engine_of,
    shared_groups,
    source_of,
)
from tests.support.parity import assert_slices_equal
from tests.support.workers import build, own_gradients, own_share, random_groups, setup_for, trained_pieces

SHARED = {
    "gpt2": "learned positions, and transposed weights",
    "phi": "a head with a bias",
    "granite": "scaled logits",
    "gemma2": "soft caps of the scores and the logits",
    "gemma4": "a multimodal checkpoint, heads of two widths, and keys that layers share",
    "gpt_oss": "sinks, and experts that are saved as one tensor",
    "deepseek_v3": "narrower values, experts that are saved in parts, and a router's fixed bias",
    "apertus": "tensors without an axis",
}
ALONE = {"lfm2": "convolutions", "bloom": "an attention of its own", "llama4_text": "attention in chunks"}


@pytest.mark.parametrize("kind", [*SHARED, *ALONE])
def test_logprobs_gradients_and_the_engine(ranks, any_model, kind):
    setup = setup_for(any_model(kind), f"{FORCED} algorithm.entropy_coef=0.01 rollout.temperature=0.9")
    assert setup.source.architecture.shares_prefixes == (kind in SHARED)
    assert_trainer_matches(ranks, setup, shared_groups())
    assert_engine_matches(setup.source)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [("deepseek_v3", shared_groups()), ("lfm2", random_groups([(5, [4])]))],
    ids=["several micro-batches", "an idle rank"],
)
def test_data_parallelism_with_recompute(ranks, any_model, kind, groups):
    settings = "parallel.dp=2 train.recompute=true train.overlap=true train.max_tokens_per_microbatch=32"
    assert_trainer_matches(ranks, setup_for(any_model(kind), f"{FORCED} {settings}"), groups)


@pytest.mark.parametrize("kind", ["gpt2", "jamba"])
def test_a_classifier_as_critic(ranks, any_model, kind):
    setup = setup_for(any_model("gpt2"), f"algorithm.name=ppo critic.path={any_model(kind, classifier=True)}")
    groups = [with_returns(group) for group in shared_groups()]
    assert_trainer_matches(ranks, setup, groups, "value")


def with_returns(group):
    samples = [replace(each, values=each.advantages / 2, returns=each.advantages) for each in group.samples]
    return replace(group, samples=tuple(samples))


def _train_adapter(setup, folder):
    worker = build(setup)
    for number, piece in enumerate(trained_pieces(setup)):  # a B of zeros would leave A without a gradient
        if "lora_B" in piece.hf_name:
            values = torch.randn(piece.shape, generator=torch.Generator().manual_seed(number))
            worker.shards.view(piece).copy_(values / 10)
    worker.save_policy(folder)
    return worker.compute_gradients(own_share(setup, shared_groups())).outputs, own_gradients(setup, worker)


@pytest.mark.parametrize("kind", ["gpt2", "gemma4", "lfm2"])
def test_lora_matches_peft_and_its_merged_model(ranks, any_model, tmp_path, kind):
    setup, final = setup_for(any_model(kind), "model.lora.rank=3 train.recompute=true"), tmp_path / "final"
    ((outputs, slices),) = ranks(1).run(_train_adapter, setup, final)
    peft = PeftModel.from_pretrained(oracle.load(setup.source.folder), final / "adapter", is_trainable=True)
    for model in (peft, oracle.load(final)):
        for key, expected in oracle.backward(model, shared_groups(), setup.recipe)[0].items():
            oracle.assert_close(outputs[key], expected, f"the log-probs of sample {key}")
    gradients = {
        name.removeprefix("base_model.model.").replace(".default", "").replace("language_model.", ""): weight.grad
        for name, weight in peft.named_parameters()
        if weight.requires_grad
    }
    assert_slices_equal([slices], gradients)


def test_a_model_whose_cache_is_wrong_is_decoded_without_it(any_model):
    source = source_of(any_model("roberta"))  # its positions do not begin at 0
    assert not source.architecture.findings.uses_cache
    assert_engine_matches(source)


def test_bfloat16_stays_close_to_float32(any_model):
    source = source_of(any_model("apertus"))  # it has a fixed tensor, which must not turn the hidden states into fp32
    model = oracle.load(source.folder)
    for request, reply in draw(engine_of(source, torch.bfloat16)):
        expected, _ = oracle.token_logprobs(model, request.prompt_ids, reply.ids, request.sampling.temperature)
        assert abs(reply.logprobs - expected.detach().numpy()).mean() < 0.05


def _kept_bytes(setup, groups):
    """Of the tensors that autograd keeps for the backward pass, apart from the weights."""
    worker, kept = build(setup), {}
    weights = {each.untyped_storage().data_ptr() for each in worker.models["policy"].chunks.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        worker.compute_gradients(own_share(setup, groups))
    return sum(size for place, size in kept.items() if place not in weights)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "deepseek_v3", "bloom"])
def test_the_planner_does_not_underestimate_activations(cpu_ranks, any_model, kind):
    setup = setup_for(any_model(kind), FORCED)
    (kept,) = cpu_ranks(1).run(_kept_bytes, setup, random_groups([(40, [160])]))
    work, model = Workload(40, 160, 1, 1, 1), setup.source.architecture
    planned = AnyDecoderPassMemory(model, setup.layout, work, Microbatches(1, 1, 1), 4, "none", False, "cpu").on_stage(
        0
    )
    assert kept <= planned <= 3 * kept, planned / kept
