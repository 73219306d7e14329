import io
import json
import os
import pickle
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rlcore.cli.main import main
from rlcore.families.registry import read_scalar_architecture
from tests.support import families, oracle, stock_megatron, tiny
from tests.support.parity import assert_slices_equal
from tests.support.runs import assert_same_run, rlcore, train_in_pool
from tests.support.stored import assert_same_bits, convert, tensors_of, there_and_back
from tests.support.workers import build, own_slices, pretrained, setup_for


def names_in(folder):
    return {file.name for file in folder.iterdir()}


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    return convert("hf-to-megatron", tiny_model, tmp_path_factory.mktemp("converted"), "--shard-gib=1e-4")


@pytest.mark.parametrize(
    ("family", "classifier"),
    [(name, False) for name in families.NAMES] + [(name, True) for name in families.CLASSIFIERS],
)
def test_there_and_back_changes_no_bit(family_model, tmp_path, family, classifier):
    source = family_model(family, classifier=True) if classifier else family_model(family)
    back = there_and_back(source, tmp_path)
    assert_same_bits(tensors_of(back), tensors_of(source))
    for file in source.iterdir():
        assert file.suffix == ".safetensors" or (back / file.name).read_bytes() == file.read_bytes()


def test_mixed_dtypes_a_tied_copy_and_rope_buffers_come_back(tiny_model, tmp_path):
    source, tensors = shutil.copytree(tiny_model, tmp_path / "source"), tensors_of(tiny_model)
    for part, dtype in {"0.self_attn.q_proj": torch.float16, "1.self_attn": torch.bfloat16}.items():
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items() if part in name}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8)
    save_file(tensors, source / "model.safetensors")
    assert_same_bits(tensors_of(there_and_back(source, tmp_path)), tensors)


def test_the_command_shards_casts_and_shows_progress(tiny_model, checkpoint, tmp_path):
    result = rlcore(
        "convert", "megatron-to-hf", checkpoint, "a b/hf", "--dtype=bfloat16", "--shard-gib=5e-5", cwd=tmp_path
    )
    folder, cast = tmp_path / "a b/hf", {name: tensor.bfloat16() for name, tensor in tensors_of(tiny_model).items()}
    assert result.stderr == "" and "converting  50%" in result.stdout and str(folder) in result.stdout
    assert_same_bits(tensors_of(folder), cast)
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 3 and all(name in load_file(folder / file) for name, file in index.items())
    assert oracle.load(folder).model.norm.weight.equal(cast["model.norm.weight"].float())
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(("tp", "tied"), [(1, True), (2, False)])
def test_stock_megatron_gives_the_oracles_logits(cpu_ranks, tmp_path, tp, tied):
    source = tiny.save_model(tmp_path / "hf", tie_word_embeddings=tied)
    model, ids = oracle.load(source), list(range(3, 90, 4))
    converted = convert("hf-to-megatron", source, tmp_path / "megatron")
    for logits in cpu_ranks(tp).run(stock_megatron.logits, converted, model.config, tp, ids):
        oracle.assert_close(logits, model(torch.tensor([ids])).logits[0].detach(), "the logits")


def test_what_stock_megatron_saves_at_tp2_converts(cpu_ranks, tiny_model, checkpoint, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    cpu_ranks(2).run(stock_megatron.save_again, checkpoint, oracle.load(tiny_model).config, 2, saved)
    cpu_ranks(2).close()
    shutil.copy(tiny_model / "config.json", saved)
    assert_same_bits(tensors_of(convert("megatron-to-hf", saved, tmp_path / "hf")), tensors_of(tiny_model))


def _loaded(setup, role, checkpoint):
    """By rlcore's loader, and then by Megatron's, which knows nothing of the slice map."""
    worker = build(setup)
    ours = own_slices(setup, worker, role=role)
    for chunk in worker.models[role].chunks:
        for weight in chunk.parameters():
            weight.detach().fill_(torch.nan)
        entries = chunk.sharded_state_dict()
        chunk.load_state_dict(
            stock_megatron.dist_checkpointing.load(entries, str(checkpoint), validate_access_integrity=False)
        )
    return ours, own_slices(setup, worker, role=role)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("gemma3_text", {}, "parallel.tp=2 parallel.pp=2 parallel.vpp=2"),
        ("qwen3_moe", {}, "parallel.ep=2 parallel.expert_tp=2"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "parallel.ep=2 parallel.pp=2"),
        ("qwen3", {"classifier": True}, "parallel.tp=2"),
    ],
)
def test_it_loads_at_any_layout(cpu_ranks, family_model, tiny_model, tmp_path, family, changes, layout):
    source = family_model(family, **changes)
    converted, role = convert("hf-to-megatron", source, tmp_path), "critic" if "classifier" in changes else "policy"
    if role == "critic":
        setup = setup_for(tiny_model, f"{layout} algorithm.name=ppo critic.path={converted}")
    else:
        setup = setup_for(converted, layout)
    for slices in zip(*cpu_ranks(setup.layout.world_size).run(_loaded, setup, role, converted), strict=True):
        assert_slices_equal(slices, tensors_of(source))


def test_a_run_from_it_is_the_run_from_its_source(cpu_ranks, tiny_recipe, checkpoint, tmp_path):
    settings = "algorithm.name=ppo train.steps=1 eval.sets={}"
    expected = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "hf", settings)
    actual = train_in_pool(cpu_ranks(1), tiny_recipe, tmp_path / "megatron", f"{settings} model.path={checkpoint}")
    assert_same_run(actual, expected)
    assert_same_bits(tensors_of(actual / "final"), tensors_of(expected / "final"))
    assert names_in(actual / "final") == names_in(expected / "final")


def test_an_untied_head_is_excused_in_a_critic(family_model, tmp_path):
    critic = pretrained(convert("hf-to-megatron", family_model("mistral"), tmp_path), read=read_scalar_architecture)
    assert "lm_head.weight" not in critic.weights.tensors


def refused(capsys, tmp_path, direction, source, *options, status=2):
    before = set(tmp_path.iterdir())
    assert main(["convert", direction, str(source), str(tmp_path / "out"), *options]) == status
    assert set(tmp_path.iterdir()) == before
    return capsys.readouterr().err


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def _edit(file, change):
    file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
        (lambda folder: _edit(folder / "__1_0.distcp", lambda old: old[:-9]), "__1_0.distcp is truncated"),
        (lambda folder: _edit(folder / "__1_0.distcp", lambda old: bytes(len(old))), "__1_0.distcp is damaged"),
        (lambda folder: _edit(folder / "__0_0.distcp", lambda old: old[:5000] + bytes(4) + old[5004:]), "checksum"),
        (lambda folder: tiny.edit_config(folder, vocab_size=90), "written with vocab_size=101, but its config has 90"),
        (lambda folder: tiny.edit_config(folder, num_attention_heads=16, num_key_value_heads=4, head_dim=8), "heads=8"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json is not valid"),
        (lambda folder: (folder / ".metadata").unlink(), ".metadata: [Errno 2]"),
        (lambda folder: _edit(folder / ".metadata", lambda old: old[:99]), "cannot read"),
        (lambda folder: _edit(folder / ".metadata", lambda _: pickle.dumps(Payload())), "posix.mkdir, which is code"),
        (lambda folder: (folder / "rlcore.json").write_text('{"format": 3}'), "has format 3"),
        (lambda folder: (folder / "rlcore.json").write_text('{"format": 2}'), "rlcore.json is damaged"),
        (
            lambda folder: _edit(folder / "rlcore.json", lambda old: old.replace(b'"family"', b'"transformers"')),
            "add model.implementation=transformers",
        ),
        (lambda folder: tiny.edit_config(folder, tie_word_embeddings=False), "lacks the tensor output_layer.weight"),
        (
            lambda folder: tiny.edit_config(folder, mlp_bias=False),
            "holds the tensor decoder.layers.mlp.linear_fc1.bias",
        ),
        (lambda folder: tiny.edit_config(folder, num_hidden_layers=4), "has shape [5, 48], but config.json implies"),
    ],
)
def test_a_damaged_checkpoint_is_named(capsys, checkpoint, tmp_path, monkeypatch, damage, message):
    monkeypatch.chdir(tmp_path)
    damage(shutil.copytree(checkpoint, tmp_path / "damaged"))
    assert message in refused(capsys, tmp_path, "megatron-to-hf", tmp_path / "damaged")


def test_a_missing_shard_and_pickled_weights_are_named(capsys, checkpoint, tmp_path):
    folder = convert("megatron-to-hf", checkpoint, tmp_path / "hf", "--shard-gib=1e-4")
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    assert f"{shard} is missing" in refused(capsys, tmp_path, "hf-to-megatron", folder)
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    assert "Pickled weights" in refused(capsys, tmp_path, "hf-to-megatron", folder)


def test_mistakes_in_the_command(capsys, tiny_model, checkpoint, tmp_path):
    assert "not a Megatron checkpoint" in refused(capsys, tmp_path, "megatron-to-hf", tiny_model)
    assert "a Megatron checkpoint already" in refused(capsys, tmp_path, "hf-to-megatron", checkpoint)
    assert "does not take model.dtype" in refused(capsys, tmp_path, "hf-to-megatron", tiny_model, "model.dtype=float32")
    assert "model.chat_template fails" in refused(
        capsys, tmp_path, "hf-to-megatron", tiny_model, "model.chat_template={% if %}"
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").write_text("kept")
    assert "already exists" in refused(capsys, tmp_path, "hf-to-megatron", tiny_model)
    assert names_in(tmp_path / "out") == {"mine"}


def test_a_value_that_the_dtype_cannot_hold(capsys, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    save_file(tensors_of(source) | {"model.norm.weight": torch.full((48,), 1e6)}, source / "model.safetensors")
    errors = refused(capsys, tmp_path, "hf-to-megatron", source, "--dtype=float16")
    assert "model.norm.weight has values too large" in errors


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(OSError(28, "No space left on device"), 1, "No space left"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_write_that_is_cut_short(capsys, tiny_model, tmp_path, fault, status, message):
    class Failing(io.BytesIO):
        def write(self, data):
            if self.tell() < 999 < self.tell() + len(data):
                raise fault
            return super().write(data)

    save = torch.save
    with patch("torch.save", lambda values, _: save(values, Failing())):
        assert message in refused(capsys, tmp_path, "hf-to-megatron", tiny_model, status=status)
