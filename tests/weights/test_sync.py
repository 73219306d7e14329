"""The plan of a sync, and the checks that catch a faulty one."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from rlcore.core.errors import OutOfSync
from rlcore.core.layout import Layout
from rlcore.families.registry import read_architecture
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.weights.messages import Message
from rlcore.weights.sharding_manager import ShardingManager, announced_needs
from rlcore.weights.streams import Needs, checked_for_completeness, whole_tensors
from rlcore.weights.sync_plan import SyncPlan, estimated_needs
from tests.support.pool import own_device
from tests.support.workers import build, setup_for
from tools import sync_plan
from tools.shapes import SHAPES, deepseek, llama, with_experts

BUCKET_BYTES = 4096
EXPERTS = with_experts(llama(32, 64, 4, 8, 4, vocab=101, tied=True) | {"head_dim": 8}, 8, 2, 16)
# Its routers have a bias in fp32.
LATENT = deepseek(32, 64, 2, 4, 4, vocab=101, experts=(4, 2, 16), dense_layers=1) | {"n_group": 1, "topk_group": 1}
LATENT |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}


def slice_map_of(config):
    return SliceMap.of(read_architecture(config, "config.json"))


def marked(slice_map, places):
    counts = {name: torch.zeros(shape) for name, shape in slice_map.hf_shapes.items()}
    for name, region in places:
        counts[name][as_index(region)] += 1
    return counts


@pytest.mark.parametrize(
    ("layout", "receivers", "tp", "ep"),
    [
        (Layout(2, 2, (2, 2), ep=4), range(8), 4, 1),
        (Layout(2, 1, (2, 2), ep=2, expert_tp=2, cp=2), range(8), 4, 4),
        (Layout(1, 3, (4,)), range(3, 7), 2, 2),
        (Layout(2, 2, (4,), ep=2), range(4, 7), 1, 1),
    ],
)
def test_each_rank_gets_what_it_needs_once_from_ranks_that_hold_it(layout, receivers, tp, ep):
    slice_map = slice_map_of(EXPERTS)
    needs = estimated_needs(slice_map, tp, ep)
    plan = SyncPlan(slice_map, layout, receivers, needs, torch.bfloat16, BUCKET_BYTES)
    rounds = [plan.rounds_of(rank) for rank in range(receivers.stop)]
    for in_one_round in zip(*rounds, strict=True):
        outgoing = [each.outgoing for each in in_one_round if each.outgoing]
        assert sorted(outgoing) == sorted(each.incoming for each in in_one_round if each.incoming)
        assert all(2 * sum(piece.numel for piece in bucket.pieces) <= BUCKET_BYTES for bucket in outgoing)
    for place, rank in enumerate(receivers):
        pieces = [piece for each in rounds[rank] if each.incoming for piece in each.incoming.pieces]
        got = marked(slice_map, [(piece.hf_name, piece.hf_region) for piece in pieces])
        wanted = marked(slice_map, [(name, own) for name, some in needs[place % tp].regions.items() for own in some])
        assert all(got[name].equal(counts) and counts.max() <= 1 for name, counts in wanted.items())
        assert 2 * sum(piece.numel for piece in pieces) == plan.traffic().received[rank]
    for rank in range(layout.world_size):
        own = slice_map.held_at(layout, layout.coordinates(rank))
        held = marked(slice_map, [(piece.hf_name, piece.hf_region) for piece in own])
        pieces = [piece for each in rounds[rank] if each.outgoing for piece in each.outgoing.pieces]
        assert all(held[piece.hf_name][as_index(piece.hf_region)].all() for piece in pieces)
    sent = plan.traffic().sent
    assert max(sent.values()) < 1.25 * sent.total() / layout.world_size


def test_a_colocated_rank_takes_from_others_only_what_it_lacks():
    slice_map, layout = slice_map_of(EXPERTS), Layout(2, 2, (4,), ep=2)
    plan = SyncPlan(slice_map, layout, range(4), estimated_needs(slice_map, 2, 2), torch.bfloat16, BUCKET_BYTES)
    assert plan.traffic().transfers.total() == 0 < plan.traffic().received.total()


def test_an_export_goes_to_one_rank_a_few_tensors_at_a_time():
    slice_map, layout = slice_map_of(EXPERTS), Layout(2, 2, (2, 2), ep=2)
    plan = SyncPlan(
        slice_map, layout, range(1), [Needs.everything(slice_map, assembled=True)], torch.bfloat16, BUCKET_BYTES
    )
    assert list(plan.traffic().received) == [0]
    held = Counter()

    def stream():
        for piece in (piece for each in plan.rounds_of(0) if each.incoming for piece in each.incoming.pieces):
            held[piece.hf_name] += 2 * piece.numel
            assert len(held) == 1 or held.total() <= BUCKET_BYTES
            yield piece, torch.zeros(piece.shape)

    assert [name for name, _ in whole_tensors(stream(), slice_map) if held.pop(name)] == list(slice_map.hf_shapes)


@pytest.mark.accept
@pytest.mark.parametrize("case", sync_plan.CASES[:4], ids=str)
def test_no_engine_rank_of_qwen3_235b_receives_much_more_than_it_holds(case):
    row, _ = sync_plan.measure(read_architecture(SHAPES["qwen3_235b_a22b"], "config.json"), case)
    assert 1 <= float(row["receives"].split()[0]) <= 1.25


def _exchange(layout, tp, ep):
    """Between ranks without models. Returns the tensors that arrived other than bit for bit."""
    slice_map, device, rank = slice_map_of(LATENT), own_device(), dist.get_rank()
    torch.manual_seed(0)
    source = {name: torch.randn(shape).to(device) for name, shape in slice_map.hf_shapes.items()}

    def read(piece):
        return source[piece.hf_name][as_index(piece.hf_region)].to(piece.dtype_in(torch.bfloat16))

    own = estimated_needs(slice_map, tp, ep)[rank % tp]
    own = replace(own, assembled=frozenset(["model.norm.weight"]))
    needs = announced_needs(own, range(tp), dist.group.WORLD, device)
    plan = SyncPlan(slice_map, layout, range(layout.world_size), needs, torch.bfloat16, BUCKET_BYTES)
    stream = checked_for_completeness(ShardingManager(plan, dist.group.WORLD, torch.bfloat16, device).stream(read), own)
    arrived = [(piece, values.clone()) for piece, values in stream]
    assert {values.dtype for _, values in arrived} == {torch.bfloat16, torch.float32}
    return [piece.hf_name for piece, values in arrived if not values.equal(read(piece))]


@pytest.mark.parametrize(("tp", "ep"), [(4, 1), (2, 2)])
def test_slices_arrive_bit_for_bit_in_bf16_and_in_fp32(ranks, tp, ep):
    assert ranks(4).run(_exchange, Layout(1, 2, (1, 1), ep=2), tp, ep) == [[]] * 4


def _columns_and_wholes(setup):
    """Each rank asks for some columns of every tensor. Returns how many tensors differ from the stored ones."""
    worker, rank = build(setup), dist.get_rank()
    if setup.source.lora:  # a new adapter changes nothing
        for weight in (each for each in worker.models["policy"].chunks.parameters() if each.requires_grad):
            weight.detach().copy_(torch.linspace(-1, 1, weight.numel()).view(weight.shape))
    everything = Needs.everything(worker.slice_map).regions
    needs = [
        Needs({name: ((*own[:-1], own[-1][start:stop]),) for name, (own,) in everything.items()})
        for start, stop in pairwise([0, 5, 6, 1000])
    ]
    manager = worker._manager_for(worker.slice_map, range(3), needs, dist.group.WORLD)
    stream = checked_for_completeness(manager.stream(worker.read_policy), needs[rank])
    arrived = [(piece, values.clone()) for piece, values in stream]
    whole = dict(whole_tensors(worker.manager.stream(worker.read_policy), worker.slice_map, device=own_device()))
    for piece, values in arrived:
        torch.testing.assert_close(values, whole[piece.hf_name][as_index(piece.hf_region)], msg=piece.hf_name)
    stored = load_file(setup.source.folder / "model.safetensors")
    return sum(not whole[name].cpu().equal(tensor) for name, tensor in stored.items())


@pytest.mark.parametrize(("more", "changed"), [("", 0), ("model.lora.rank=2", 5 * 7)])
def test_sharded_and_merged_weights_can_be_cut_into_columns(ranks, tiny_model, more, changed):
    setup = setup_for(tiny_model, f"parallel.dp=3 parallel.shard_parameters=true rollout.sync_bucket_mib=0.2 {more}")
    assert ranks(3).run(_columns_and_wholes, setup) == [changed] * 3


DAMAGED = "model.layers.1.mlp.up_proj.weight"


def _sync_with(fault, setup):
    """The first sync is sound. In the second, rank 0 sends something wrong, or rank 1 mishandles what it gets."""
    worker, pack, stream, first_messages = build(setup), Message.pack, ShardingManager.stream, {}

    def faulty_pack(message, buffer, read, sync):
        pack(message, buffer, read, sync)
        first = first_messages.setdefault(message, buffer.clone())
        places = [place for piece, place in message.unpack(buffer, 0) if piece.hf_name == DAMAGED]
        if places and sync == 2 and fault == "last bit":
            places[0].view(torch.int16)[0, 0] ^= 1
        elif places and sync == 2 and fault == "old message":
            buffer.copy_(first)

    def faulty_stream(manager, read):
        earlier = None
        for piece, values in stream(manager, read):
            if piece.hf_name != DAMAGED or dist.get_rank() == 0 or fault not in ("dropped", "misplaced"):
                yield piece, values
            elif fault == "misplaced":  # the count of elements stays right
                yield earlier if earlier and earlier.shape == piece.shape else piece, values
                earlier = piece

    with patch.object(Message, "pack", faulty_pack):
        worker.sync_weights(0)
        try:
            with patch.object(ShardingManager, "stream", faulty_stream):
                worker.sync_weights(1)
        except OutOfSync as error:
            return str(error), worker.engine_is_asleep()
    return None, worker.engine_is_asleep()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("last bit", f"from rank 0 to rank 1 differ in the part with .*{DAMAGED}"),
        ("old message", "corrupted a bucket in transit: the checksums of round"),
        ("dropped", f"did not deliver exactly one copy of {DAMAGED}"),
        ("misplaced", f"did not deliver exactly one copy of {DAMAGED}"),
    ],
)
def test_a_faulty_sync_in_bf16_names_the_fault_and_leaves_the_engine_without_weights(ranks, tiny_model, fault, message):
    setup = setup_for(tiny_model, "parallel.pp=2 model.dtype=bfloat16 rollout.sync_bucket_mib=0.004")
    sound, (error, has_no_weights) = ranks(2).run(_sync_with, fault, setup)
    assert sound == (None, False) and has_no_weights
    assert re.search(message, error)
