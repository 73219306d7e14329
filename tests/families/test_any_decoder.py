"""Which models run as transformers' own module, what is refused, and which checkpoints load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlcore.config.schema.models import ModelConfig, ParallelConfig
from rlcore.core.batch import forest_of
from rlcore.core.errors import UserError
from rlcore.core.files import read_json
from rlcore.core.layout import Layout
from rlcore.families.hf_config import overridden
from rlcore.families.layouts import check_split
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap
from rlcore.run.balance import Balancer
from tests.support.any_decoder import source_of, tiny_config
from tests.support.workers import random_groups


def read(config, **settings):
    return read_architecture(config, "config.json", ModelConfig(**settings))


def config_of(kind, **changes):
    return json.loads(tiny_config(kind, **changes).to_json_string())


def test_the_recipe_can_force_either_implementation(tiny_model):
    llama = read_json(tiny_model / "config.json")
    assert read(llama).implementation == "family"
    assert read(llama, implementation="transformers").description.startswith("transformers' LlamaForCausalLM; packed")
    with pytest.raises(UserError, match="no family describes model_type='gpt2'"):
        read(config_of("gpt2"), implementation="family")
    with pytest.raises(UserError, match=r"hidden_act='relu' is not supported.*model\.implementation=transformers"):
        read(llama | {"hidden_act": "relu"})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "made_up", "quantization_config": {"quant_method": "awq"}}, "does not know it"),
        ({"model_type": "t5"}, "it is an encoder-decoder model"),
        ({"model_type": "vit"}, "no causal language model for it"),
        ({"model_type": "qwen3_vl"}, "no causal language model for its text model, qwen3_vl_text"),
        ({"model_type": "bert", "num_hidden_layers": 2}, "it is not causal"),
        ({"model_type": "olmo2", "hidden_size": "wide"}, "transformers refuses its config.*hidden_size"),
    ],
)
def test_a_refusal_names_the_type_and_the_cause(config, cause):
    with pytest.raises(UserError, match=f"model_type='{config['model_type']}'.*{cause}"):
        read(config)


@pytest.mark.parametrize(
    ("kind", "overrides", "name"),
    [
        ("gemma4", {"text_config": {"slidng_window": 4}}, "text_config.slidng_window"),
        ("olmo2", {"rope_parameters": {"factr": 4}}, "rope_parameters.factr"),
        ("olmo3", {"rope_parameters": {"full_attention": {"theta": 4}}}, "rope_parameters.full_attention.theta"),
    ],
)
def test_a_misspelt_override_inside_a_block_is_refused(kind, overrides, name):
    with pytest.raises(UserError, match=f"config_overrides.{name} is not a field"):
        read(overridden(config_of(kind), overrides), config_overrides=overrides)


def test_kimi_runs_as_transformers_deepseek_with_an_override_of_its_rope():
    overrides = {"rope_parameters": {"rope_theta": 55.0}}
    config = overridden(config_of("deepseek_v3"), overrides) | {"model_type": "kimi_k2"}
    assert read(config, implementation="transformers", config_overrides=overrides).class_name == "DeepseekV3ForCausalLM"


def test_a_misspelt_override_is_refused():
    with pytest.raises(UserError, match="n_layers is not a field of gpt2; did you mean n_layer"):
        read(config_of("gpt2") | {"n_layers": 2}, config_overrides={"n_layers": 2})


@pytest.mark.parametrize("degree", ["tp", "pp", "ep"])
def test_only_data_parallelism_splits_it(degree):
    with pytest.raises(UserError, match=f"parallel.{degree}=2 needs a family.*use parallel.dp"):
        check_split(ParallelConfig(**{degree: 2}), read(config_of("gpt2")))


def test_the_check_sees_what_only_long_sequences_reach():
    """At these sizes, a short pack would never leave the first chunk, or the original context."""
    chunked = read(config_of("llama4_text", attention_chunk_size=8192, attn_temperature_tuning=False))
    assert "neither causal nor a sliding window" in chunked.description
    longer = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    assert read(config_of("phi3", rope_parameters={"rope_type": "longrope", **factors}) | longer).context == 4096


def _weights(source):
    pieces = source.weights.read(SliceMap.of(source.architecture).whole())
    return {piece.hf_name: values.clone() for piece, values in pieces}


def test_a_checkpoint_without_the_decoder_s_prefix_and_with_old_masks_loads(any_model, tmp_path):
    folder = shutil.copytree(any_model("gpt2"), tmp_path / "old")
    tensors = {
        name.removeprefix("transformer."): each for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    torch.testing.assert_close(_weights(source_of(folder)), _weights(source_of(any_model("gpt2"))), rtol=0, atol=0)
    save_file(tensors | {"h.4.ln_1.weight": torch.ones(3)}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    with pytest.raises(UserError, match=r"h\.4\.ln_1\.weight, which the model in its config\.json does not have"):
        source_of(folder)


def test_sequences_that_run_alone_count_their_prompt_each(any_model):
    model = source_of(any_model("lfm2")).architecture
    (share,) = Balancer(model, Layout(1, 1, (model.layers,)), 100).shares(random_groups([(40, [9] * 6)]))
    assert [len(forest_of(batch, shares_prefixes=False)) for batch in share.microbatches] == [96] * 3
