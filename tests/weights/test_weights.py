from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from rlcore.core.files import new_folder
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.lora_weights import dithered_to_bfloat16
from rlcore.models.gpt import build_chunks
from rlcore.models.megatron_config import Training, initialize_megatron, transformer_config
from rlcore.weights.shards import LocalShards
from rlcore.weights.streams import whole_tensors
from tests.support import oracle, tiny
from tests.support.workers import build, pretrained, setup_for

ALL_THREE = "parallel.tp=2 parallel.pp=2 parallel.dp=2"


def _writes_per_element(setup):
    model, layout, cpu = setup.source.architecture, setup.layout, torch.device("cpu")
    at = initialize_megatron(layout, cpu)
    gpt = build_chunks(
        model, None, transformer_config(model, layout, torch.float32, cpu, Training()), layout, at.pp, cpu
    )
    for weight in gpt.parameters():
        weight.detach().zero_()
    shards = LocalShards(gpt)
    for piece in SliceMap.of(model).held_at(layout, at):
        shards.view(piece).add_(1)
    return Counter(torch.cat([weight.detach().flatten() for weight in gpt.parameters()]).tolist())


@pytest.mark.parametrize("tied", [True, False])
def test_every_element_is_written_exactly_once(cpu_ranks, tmp_path, tied):
    setup = setup_for(tiny.save_model(tmp_path, tie_word_embeddings=tied), "parallel.tp=2 parallel.pp=2")
    for rank, writes in enumerate(cpu_ranks(4).run(_writes_per_element, setup)):
        padded_row = 48 * (rank % 2)  # 101 rows become 2 x 51
        assert set(writes) <= {0, 1} and writes[0] == padded_row


def _sync_and_save(setup, folder):
    worker = build(setup)
    stream = whole_tensors(worker.manager.stream(worker.shards.view), worker.slice_map)
    received = {name: tensor.numpy().copy() for name, tensor in stream}
    with patch("rlcore.trainer.roles.SHARD_BYTES", 100_000):
        worker.save_policy(folder)
    dist.barrier()
    return received


def test_every_rank_and_a_sharded_folder_get_the_sources_bytes(ranks, tiny_model, tmp_path):
    setup = setup_for(tiny_model, f"{ALL_THREE} rollout.sync_bucket_mib=0.002")
    source = load_file(tiny_model / "model.safetensors")
    for received in ranks(8).run(_sync_and_save, setup, tmp_path / "final"):
        assert received.keys() == source.keys()
        assert all((received[name] == tensor.numpy()).all() for name, tensor in source.items())
    assert len(list((tmp_path / "final").glob("model-*.safetensors"))) > 2
    saved = oracle.load(tmp_path / "final").state_dict()
    assert all(saved[name].equal(tensor) for name, tensor in source.items())
    assert pretrained(tmp_path / "final").weights.tensors.keys() == source.keys()


def test_merging_keeps_changes_below_half_a_bf16_step():
    torch.manual_seed(0)
    base = ((1.1 + 0.8 * torch.rand(200, 300)) * torch.randn(300).sign()).bfloat16()
    whole, part = (range(200), range(300)), (range(7, 50), range(100, 300))
    changed = base.float() + 1e-3
    assert changed.bfloat16().equal(base), "rounding to the nearest drops the change"
    rounded = dithered_to_bfloat16(changed.clone(), whole)
    assert (rounded.float() - base).mean().item() == pytest.approx(1e-3, rel=0.03)
    assert (rounded.float() - changed).abs().max() < 2**-7
    assert dithered_to_bfloat16(changed[as_index(part)].clone(), part).equal(rounded[as_index(part)])
    assert dithered_to_bfloat16(base.float(), whole).equal(base)


def test_an_interrupted_save_leaves_no_final(tmp_path):
    with pytest.raises(OSError, match="disk full"), new_folder(tmp_path / "final") as partial:
        (partial / "config.json").touch()
        assert not (tmp_path / "final").exists()
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == []
