import re

import pytest

from rlcore.cluster.placement import Devices, place
from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError
from tests.support.workers import pretrained

LAPTOP, TWO_NODES = Devices("cpu"), Devices("cuda", (8, 8))
SEPARATE = "rollout.placement=separate"


@pytest.fixture
def placed(tiny_model):
    model = pretrained(tiny_model).architecture
    return lambda devices, overrides: place(load_recipe("quickstart", overrides.split()), {"policy": model}, devices)


@pytest.mark.parametrize(
    ("devices", "overrides", "dp", "replicas", "blocks"),
    [
        (LAPTOP, "", 1, 1, [1]),
        (LAPTOP, "rollout.tp=2", 2, 1, [2]),
        (LAPTOP, f"{SEPARATE} parallel.pp=2 rollout.tp=2", 1, 1, [1, 1, 2]),
        (Devices("cpu", (64, 64)), "", 1, 1, [1]),
        (TWO_NODES, "parallel.tp=2 parallel.pp=2 rollout.tp=8", 4, 2, [8, 8]),
        (TWO_NODES, "parallel.tp=2 rollout.tp=16", 8, 1, [8, 8]),
        (Devices("cuda", (6, 6)), f"{SEPARATE} parallel.dp=4 rollout.tp=8", 4, 1, [1, 1, 1, 1, 4, 4]),
        (Devices("cpu", (1, 1), are_processes=True), "rollout.tp=2", 2, 1, [1, 1]),
        (LAPTOP, "parallel.ep=4 parallel.tp=2", 2, 4, [2, 2]),
        (Devices("cuda", (6,)), "parallel.ep=4", 4, 4, [1] * 4),
        (TWO_NODES, f"{SEPARATE} parallel.ep=4 rollout.replicas=2", 12, 2, [1] * 14),
        (TWO_NODES, "parallel.pp=5", 3, 15, [1] * 15),
        (TWO_NODES, f"{SEPARATE} parallel.tp=2 rollout.tp=4", 4, 2, [2, 2, 2, 2, 4, 4]),
        (TWO_NODES, f"{SEPARATE} parallel.tp=2 parallel.dp=2 rollout.tp=4", 2, 3, [2, 2, 4, 4, 4]),
        (TWO_NODES, f"{SEPARATE} parallel.tp=2 rollout.replicas=2", 7, 2, [2] * 7 + [1, 1]),
    ],
)
def test_what_is_unset_fills_the_gpus(placed, devices, overrides, dp, replicas, blocks):
    placement = placed(devices, overrides)
    assert (placement.layout.dp, placement.replicas, placement.blocks) == (dp, replicas, blocks)


@pytest.mark.parametrize(
    ("devices", "overrides", "message"),
    [
        (TWO_NODES, "parallel.dp=17", "needs 17 GPU(s), and there are 16"),
        (Devices("cuda", (1,)), SEPARATE, "rollout.tp x replicas needs 2 GPU(s), and there are 1"),
        (Devices("cuda", (3, 3)), "parallel.tp=2", "Each TP group must stay on one node"),
        (LAPTOP, "parallel.dp=3 rollout.tp=2", "share the trainer's 3 rank(s)"),
        (LAPTOP, "rollout.replicas=2", "share the trainer's 1 rank(s)"),
        (Devices("cpu", (2,), are_processes=True), SEPARATE, "needs Ray"),
        (Devices("cpu", (3, 3), are_processes=True), "rollout.tp=2", "must divide --nproc-per-node or exceed it"),
    ],
)
def test_refused(placed, devices, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        placed(devices, overrides)


def test_a_separate_critic_takes_its_devices_first(tiny_model):
    overrides = f"{SEPARATE} parallel.tp=2 rollout.tp=4 critic.placement=separate critic.parallel.pp=4"
    recipe = load_recipe("quickstart_ppo", overrides.split())
    models = dict.fromkeys(["policy", "reference", "critic"], pretrained(tiny_model).architecture)
    placement = place(recipe, models, TWO_NODES)
    assert placement.worlds == [range(6), range(6, 10), range(10, 14)]
    assert placement.sites["critic"].layout.stage_layers == (2, 1, 1, 1) and placement.blocks == [
        2,
        2,
        2,
        4,
        1,
        1,
        1,
        1,
    ]
    with pytest.raises(UserError, match=r"critic.parallel.tp x cp x pp x dp \+ rollout.tp x replicas needs 10 GPU"):
        place(recipe, models, Devices("cuda", (8,)))
    with pytest.raises(UserError, match=r"critic.placement=separate needs Ray"):
        place(recipe, models, Devices("cpu", (2,), are_processes=True))
