"""The policy takes the engine's experts: its gradients at every layout, the routes' way to it, and their lifetime."""

import gc
import pickle
import socket
import time
from collections import ChainMap
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch

import rlcore
from rlcore.config.load import load_recipe
from rlcore.core.batch import samples_of
from rlcore.core.errors import RankFailure, UserError
from rlcore.core.routes import HeldRoutes, Routes, RouteServer
from rlcore.core.row_store import RowClient, RowSpan
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.engine import BuiltinEngine
from rlcore.run.resolve import check_policy_layout
from rlcore.run.route_choice import replayed_ratio, with_routes
from tests.support import oracle, runs
from tests.support.engines import text_of
from tests.support.forests import groups_along, random_paths
from tests.support.parity import assert_matches_transformers
from tests.support.routes import assert_routes_outlast_stops_and_syncs, force_experts
from tests.support.tool_task import two_turns
from tests.support.trees import HABITS, Agent, group_of, play
from tests.support.workers import pretrained, setup_for

REPLAY = "rollout.replay_routing=true"
accept = pytest.mark.accept


def with_random_routes(groups, model, servers):
    """No two samples agree on a token. Each has two turns, but every fourth has no routes.

    Also returns the experts that the rule gives to each prefix: of the newest version, and then of the first sample.
    """
    generator, kind, by_prefix, result = np.random.default_rng(0), model.decoder_layers[-1].feed_forward, {}, []
    for group in groups:
        (sample,) = group.samples
        if sample.key % 4 != 1:
            ids, version = [*group.prompt_ids.tolist(), *sample.trajectory.ids[:-1].tolist()], sample.key % 3
            ranks = generator.random((len(ids), len(model.expert_layers), kind.experts))
            experts, cut = ranks.argsort()[..., : kind.experts_per_token].astype(np.uint8), len(ids) // 2
            turns = [Routes(0, experts[:cut]), Routes(cut, experts[cut:])]
            spans = [server.keep(sample.key, own, version) for server, own in zip(servers, turns, strict=True)]
            sample = replace(sample, trajectory=replace(sample.trajectory, routes=HeldRoutes(spans)))
            for place, own in enumerate(experts):
                if by_prefix.get(prefix := tuple(ids[: place + 1]), (-1,))[0] < version:
                    by_prefix[prefix] = version, own
        result.append(replace(group, samples=(sample,)))
    return with_routes(result), {prefix: own for prefix, (_, own) in by_prefix.items()}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", ""),
        ("glm4_moe", "parallel.tp=2 parallel.pp=2 train.recompute=true train.max_tokens_per_microbatch=40"),
        ("qwen3_moe", "parallel.cp=2 parallel.ep=2"),
        pytest.param("qwen3_moe", "parallel.ep=2 train.max_tokens_per_microbatch=1", marks=accept),
        pytest.param("qwen3_moe", "parallel.dp=2 parallel.shard_parameters=true", marks=accept),
        pytest.param("qwen3_moe", "parallel.cp=2 parallel.tp=2 train.recompute=selective", marks=accept),
        pytest.param("deepseek_v3", "parallel.pp=2 parallel.vpp=2 train.max_tokens_per_microbatch=30", marks=accept),
    ],
)
def test_gradients_are_those_of_the_chosen_routes(ranks, family_model, family, layout):
    setup = setup_for(family_model(family), f"{REPLAY} {layout}")
    with closing(RouteServer("127.0.0.1")) as first, closing(RouteServer("127.0.0.1")) as second:
        groups = groups_along(random_paths(3, depth=3, longest=12), seed=0)
        groups, by_prefix = with_random_routes(groups, setup.source.architecture, [first, second])
        assert any(sample.routes and not sample.trajectory.routes for sample in samples_of(groups))
        model = force_experts(oracle.load(setup.source.folder), by_prefix.get)
        assert_matches_transformers(ranks, setup, groups, model=model)


class RoutedAgent(Agent):
    """Its engine reports routes from where an episode asks for them, and no two of its turns agree on a token."""

    def __init__(self, generator, model, server, keys):
        super().__init__(generator)
        self.model, self.server, self.keys, self.by_prefix = model, server, keys, {}
        self.version = int(generator.integers(3))

    def routes(self, context, reply):
        ids, kind = context + reply[:-1], self.model.decoder_layers[-1].feed_forward
        start = max(0, self.tree.match(np.array(context)).length - 1)
        ranks = self.generator.random((len(ids) - start, len(self.model.expert_layers), kind.experts))
        experts = ranks.argsort()[..., : kind.experts_per_token].astype(np.uint8)
        for stop, own in enumerate(experts, start + 1):
            self.by_prefix.setdefault(tuple(ids[:stop]), own)
        return HeldRoutes([self.server.keep(next(self.keys), Routes(start, experts), self.version)])


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.ep=2 train.max_tokens_per_microbatch=24",
        pytest.param("", marks=accept),
        pytest.param("parallel.tp=2 parallel.pp=2 train.max_tokens_per_microbatch=1", marks=accept),
        pytest.param("parallel.cp=2 parallel.ep=2", marks=accept),
    ],
)
def test_in_a_tree_a_token_has_the_routes_of_the_first_turn_that_read_it(ranks, family_model, layout):
    setup = setup_for(family_model("qwen3_moe"), f"{REPLAY} {layout}")
    with closing(RouteServer("127.0.0.1")) as server:
        agents = play(HABITS, kind=RoutedAgent, model=setup.source.architecture, server=server, keys=count())
        by_prefix = ChainMap(*(agent.by_prefix for agent in sorted(agents, key=lambda agent: -agent.version)))
        groups = with_routes([group_of(agents)])
        assert replayed_ratio(groups) == 1
        model = force_experts(oracle.load(setup.source.folder), by_prefix.get)
        assert_matches_transformers(ranks, setup, groups, model=model)


def test_the_builtin_engine_reports_the_experts_of_every_token(family_model):
    older, newer = (family_model("glm4_moe", seed=seed) for seed in range(2))
    decoder = Decoder(pretrained(older).architecture, 101, torch.float32, torch.device("cpu"), records_routes=True)
    assert_routes_outlast_stops_and_syncs(BuiltinEngine(decoder, text_of, 64, 2**30), older, newer)


def test_in_fp32_replay_changes_no_update(cpu_ranks, tiny_recipe, family_model, tmp_path):
    settings = f"{two_turns(tmp_path, family_model('qwen3_moe'))} parallel.ep=2 eval.sets={{}} train.steps=2"
    free = runs.train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path / "free", settings)
    replayed = runs.train_in_pool(cpu_ranks(2), tiny_recipe, tmp_path / "replayed", f"{settings} {REPLAY}")
    runs.assert_same_run(replayed, free)
    assert [row["actor/replayed_ratio"] for row in runs.read_jsonl(replayed / "metrics.jsonl")] == [1, 1]


def _session_with_wrong_routes(recipe, overrides):
    """The replica keeps other experts than its engine chose. No cycle is collected, so none may hold any routes."""
    servers, keep = set(), RouteServer.keep

    def keep_others(server, key, routes, version):
        servers.add(server)
        return keep(server, key, routes._replace(experts=(routes.experts + 1) % 4), version)

    def kept(at_most):
        deadline = time.monotonic() + 10
        while sum(map(len, servers)) > at_most and time.monotonic() < deadline:
            time.sleep(0.01)
        return sum(map(len, servers))

    gc.disable()
    with patch.object(RouteServer, "keep", keep_others), rlcore.session(recipe, overrides) as s:
        s.evaluate()
        assert not servers
        groups = s.generate()
        copies = pickle.loads(pickle.dumps(groups))  # they have no routes
        for model in ("policy", "reference", "critic"):
            replayed, free = (np.concatenate(sum(s.logprobs(each, model), [])) for each in (groups, copies))  # noqa: RUF017
            assert (np.abs(replayed - free).max() > 0.1) if model == "policy" else np.array_equal(replayed, free)
        assert kept(40) == 5 * 4 * 2
        del groups[1:]
        assert kept(8) == 4 * 2
        s.forward_backward(s.batch(groups))
        s.step()
        s.finish_step()
        del groups
        assert kept(0) == 0
    gc.enable()


def test_only_the_policy_replays_and_routes_go_with_their_samples(cpu_ranks, tiny_recipe, family_model, tmp_path):
    settings = f"{two_turns(tmp_path, family_model('qwen3_moe'))} {REPLAY} run.dir={tmp_path / 'run'} model.lora.rank=2"
    settings += " algorithm.name=ppo algorithm.kl_coef=0.1 rollout.max_logprob_gap=100 eval.sets.heldout.max_rows=2"
    cpu_ranks(1).run(_session_with_wrong_routes, tiny_recipe, settings.split())


@accept
def test_an_asynchronous_run_on_ray_with_a_replay_queue_and_a_resume(tiny_recipe, family_model, tmp_path):
    """Weights change in the middle of replies. The groups of the checkpoint have lost their routes."""
    settings = f"{two_turns(tmp_path, family_model('qwen3_moe'))} {REPLAY} {runs.ASYNCHRONOUS} rollout.replicas=2"
    settings += " rollout.top_k=20 rollout.top_p=0.9 buffer.priority=linear_decay buffer.reuse_cooldown=0 optim.lr=1e-2"
    settings += f" buffer.max_age=4 buffer.new_per_step=3 buffer.args.decay=0 eval.every=4 run.dir={tmp_path / 'run'}"
    for steps in (12, 16):
        runs.rlcore("train", tiny_recipe, *settings.split(), f"train.steps={steps}")
    rows = runs.read_jsonl(tmp_path / "run/metrics.jsonl")[1:]
    ratios = [row["actor/replayed_ratio"] for row in rows]
    assert ratios[:12] == [1] * 12 and ratios[12] < 1 and max(row["buffer/max_staleness"] for row in rows) >= 2
    errors = [row["actor/logprob_error"] for row in rows if "actor/logprob_error" in row]
    assert len(errors) > 2 and max(errors) < 1.001


def test_a_server_answers_only_with_its_secret_and_only_what_it_keeps():
    with closing(RouteServer("127.0.0.1")) as server, closing(RowClient()) as client:
        experts, rows = np.arange(60, dtype=np.uint8).reshape(6, 5, 2), np.zeros((3, 1, 2), np.int16)
        address = server.keep(7, Routes(2, experts), 0).server
        with socket.create_connection(address[:2]) as stranger, suppress(ConnectionResetError):
            stranger.sendall(bytes(32) + np.int64([1, 1, 2, 7, 3, 5]).tobytes())
            assert stranger.recv(1) == b""
        client.fill(rows, [(1, RowSpan(address, 7, 3, 5))], np.uint8, "routes", 1)
        assert rows[:, 0].tolist() == [[0, 0], *experts[1:3, 1].tolist()]
        server.release([7])
        with pytest.raises(RankFailure, match="cannot fetch routes"):
            client.fill(rows, [(1, RowSpan(address, 7, 3, 5))], np.uint8, "routes", 1)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("qwen3", "", "has no effect: this model has no experts"),
        ("qwen3_moe", "model.implementation=transformers", "needs a family"),
        ("qwen3_moe", "run.mode=train buffer.store=a.jsonl", "cannot be used with run.mode=train"),
        ("qwen3_moe", "run.mode=explore buffer.store=a.jsonl", "cannot be used with run.mode=explore"),
    ],
)
def test_what_cannot_replay_is_refused(family_model, family, overrides, reason):
    model = setup_for(family_model(family), overrides).source.architecture
    with pytest.raises(UserError, match=f"rollout.replay_routing=true {reason}"):
        check_policy_layout(load_recipe("quickstart", [REPLAY, *overrides.split()]), {"policy": model})
