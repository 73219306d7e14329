"""A worker's set-up for a small Llama with random weights."""

from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from rlcore.cluster.placement import Devices, place
from rlcore.config.load import recipe_for_model
from rlcore.families.registry import read_architecture
from rlcore.formats.hf_folder import read_json
from rlcore.formats.pretrained import Pretrained, open_weights
from rlcore.workers.setup import WorkerSetup

VOCAB = 8_192


def random_setup(folder: Path, overrides: list[str], *, hidden: int, layers: int) -> WorkerSetup:
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    disable_progress_bar()
    LlamaForCausalLM(LlamaConfig(**sizes, **heads, vocab_size=VOCAB, max_position_embeddings=2**16)).save_pretrained(
        folder
    )
    config = read_json(folder / "config.json")
    model = read_architecture(config, "config.json")
    recipe = recipe_for_model(str(folder), ["rollout.kv_cache_gib=0.1", *overrides])
    source = Pretrained(folder, config, model, open_weights(folder, model), VOCAB)
    return WorkerSetup(
        recipe, {"policy": source}, place(recipe, {"policy": model}, Devices("cpu")), longest_sequence=64
    )
