"""What the Ray launcher decides without a cluster: bundles, variables, and what all nodes can run."""

from types import SimpleNamespace

import pytest

from rlcore.cluster.placement import Devices
from rlcore.cluster.ray_bundles import bundle_of_each_rank, bundle_sizes
from rlcore.cluster.ray_nodes import common_to, forwarded_variables
from rlcore.config.load import load_recipe
from rlcore.core.errors import UserError
from rlcore.core.layout import Layout, Placement, Site
from rlcore.core.machine import Machine
from rlcore.run.resolve import place_models


def layout(tp, dp, ep=1, pp=1):
    return Layout(tp, dp, stage_layers=(1,) * pp, ep=ep)


@pytest.mark.parametrize(
    ("placement", "per_node", "sizes"),
    [
        (Placement(layout(1, 8, ep=8), 2, 3, colocated=False), (8, 8), [8, 2, 2, 2]),
        (Placement(layout(2, 16, ep=32, pp=16), 4, 128, colocated=True), (8,) * 64, [8] * 64),
        (Placement(layout(1, 8, ep=8), 1, 8, colocated=True), (6, 2), [2] * 4),
        (Placement(layout(2, 4), 1, 0, colocated=False), (8,), [2] * 4),
        (Placement(layout(2, 2), 1, 4, True, {"critic": Site(layout(1, 4, ep=4), 4)}), (4, 4), [2, 2, 4]),
    ],
)
def test_a_bundle_holds_as_much_of_an_ep_group_as_fits(placement, per_node, sizes):
    assert bundle_sizes(placement, Devices("cuda", per_node)) == sizes


def test_ranks_follow_nodes_in_whatever_order_ray_gives_them():
    sizes, nodes = [1, 1, 1, 1, 1, 1, 2, 2], "cabacabb"
    assert "".join(nodes[bundle] for bundle in bundle_of_each_rank(sizes, nodes)) == "baaaccbbbb"


def test_which_variables_reach_a_joined_cluster(monkeypatch):
    overrides = ["NCCL_DEBUG", "VLLM_MAX_TOKENS_PER_EXPERT", "TORCH_NCCL_BLOCKING_WAIT", "NVTE_FLASH_ATTN"]
    overrides += ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_DEVICE_MAX_CONNECTIONS"]
    defaults = ["GLOO_SOCKET_IFNAME", "NCCL_IB_HCA", "VLLM_CACHE_ROOT"]
    never = ["CUDA_VISIBLE_DEVICES", "VLLM_HOST_IP", "VLLM_PORT", "NCCL_VERSION", "VLLM_API_KEY", "HF_TOKEN", "PATH"]
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", dict.fromkeys(overrides + defaults + never, "1"))
        assert [list(each) for each in forwarded_variables()] == [overrides, defaults]


def test_nodes_that_differ(tiny_recipe, capsys):
    full = Machine("cuda", True, "0.1", {"apex": "it is missing"})
    odd = Machine("cuda", False, None, {"apex": "it is missing", "transformer_engine": "it is missing"})
    assert not common_to({"a": full, "b": full}).differences
    machine = common_to({"a": full, "b": full, "c": odd})
    launcher = SimpleNamespace(name="ray", devices=Devices("cuda", (1, 1, 1)), machine=machine)

    def placed(*overrides):
        return place_models(
            load_recipe(str(tiny_recipe), ["model.dtype=auto", *overrides]), ["policy"], launcher
        ).recipe

    with pytest.raises(UserError, match=r"nodes differ: vLLM 0\.1 on a and 1 more, no vLLM on c; install the same"):
        placed("rollout.engine=auto")
    assert (placed().model.dtype, placed().model.kernels) == ("float32", "pytorch")
    assert "fast bf16 on a and 1 more, no fast bf16 on c" in capsys.readouterr().err
    with pytest.raises(UserError, match="transformer_engine cannot be used: it is missing, on c"):
        placed("model.kernels=transformer_engine")
