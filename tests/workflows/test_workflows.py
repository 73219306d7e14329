"""Episodes on the real engine, with the tiny model."""

import re
from collections import Counter
from unittest.mock import patch
from weakref import WeakSet

import numpy as np
import pytest
import torch

from rlcore.core.errors import RunError, UserError
from rlcore.core.stop import Stopped, StopRequest
from rlcore.rollout.failures import RewardBroken
from rlcore.workflows.state import EpisodeState
from tests.support import oracle, tiny
from tests.support.agents import eventually
from tests.support.engines import text_of
from tests.support.runs import read_jsonl, write_jsonl
from tests.support.tasks import RecordingEngine, marked, recipe_of, roll_out, user_file

HEAD = (
    "import asyncio, json, pathlib, time\nfrom rlcore import workflows\nLOG = pathlib.Path(__file__).with_name('log')\n"
)
STRIPS_THINKING = tiny.TEMPLATE.replace("message.content", "message.content.split('>')[-1]")


@pytest.fixture
def engine(tiny_model):
    return RecordingEngine(tiny_model)


@pytest.fixture
def play(tmp_path, tiny_model, engine):
    def groups(source, rows=1, stop=None, engines=(engine,), **blocks):
        file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": row} for row in range(rows)])
        named = user_file(tmp_path, HEAD + source)
        blocks["workflow"] = {"name": named("flow")} | blocks.get("workflow", {})
        blocks["reward"] = {"name": named("reward") if "def reward" in source else None} | blocks.get("reward", {})
        blocks["data"] = {"path": str(file)} | blocks.get("data", {})
        return roll_out(recipe_of(tmp_path, tiny_model, **blocks), *engines, stop=stop)

    return groups


def outcomes(groups):
    return [(sample.score.reward, sample.failure) for group in groups for sample in group.samples]


def test_a_workflow_writes_the_prompt_where_the_rows_have_none(play):
    source = """
def flow(episode):
    try:
        episode.generate()
    except ValueError as error:
        episode.add_message("user", str(error)[:21])
    episode.generate()
    return 1
"""
    (group,) = play(source, data={"prompt_key": None, "system_prompt": "be"})
    assert outcomes([group]) == [(1, None)] * 2
    assert (group.prompt + group.samples[0].response).startswith("<s>s:be<|end|>u:the model has nothing<|end|>a:")


def test_a_single_turn_step_submits_all_its_requests_in_one_call(play, engine):
    play("def reward(): return 1", rows=20, workflow={"name": "simple"})
    assert [[request.stream[1:] for request in call] for call in engine.submitted] == [
        [(draw, sample, 0) for draw in range(20) for sample in range(2)]
    ]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, STRIPS_THINKING], ids=["plain", "strips thinking"])
def test_ids_only_grow_and_only_the_models_own_are_scored(play, engine, tiny_model, template):
    source = """
async def flow(episode):
    await episode.generate(max_new_tokens=30)
    episode.add_message("tool", "1<|end|>")
    episode.add_message("user", "go")
    await episode.generate(max_new_tokens=2)
    episode.add_text("=<think>")
    await episode.generate(max_new_tokens=1)
    episode.add_message("tool", "never seen")
    return 1
"""
    blocks = {"rollout": {"max_new_tokens": 30}, "algorithm": {"group_size": 16}, "data": {"reply_prefix": "<think>"}}
    (group,) = play(source, model={"chat_template": template}, **blocks)
    model, requests, endings = oracle.load(tiny_model), [each for call in engine.submitted for each in call], set()
    for number, trajectory in enumerate(sample.trajectory for sample in group.samples):
        ids = np.concatenate([group.prompt_ids, trajectory.ids])
        contexts = [request.prompt_ids for request in requests if request.stream.sample == number]
        assert len(contexts) == 3 and all(np.array_equal(own, ids[: len(own)]) for own in contexts)
        first = trajectory.ids[: np.argmin(trajectory.mask)]
        endings.add(has_ended := first[-1] in (tiny.EOS, tiny.TURN_END))
        between = "<|end|>" * (not has_ended) + "t:1<|end|><|end|>u:go<|end|>a:"
        assert re.fullmatch(
            rf"(?s)\[{re.escape(text_of(first))}]{re.escape(between)}\[.+]=<think>\[.+]", marked(trajectory)
        )
        assert trajectory.ids[~trajectory.mask].tolist().count(tiny.TURN_END) == 2 + (not has_ended), (
            "the tool's is text"
        )
        expected, _ = oracle.token_logprobs(model, group.prompt_ids, trajectory.ids)
        oracle.assert_close(trajectory.logprobs, expected.detach().numpy() * trajectory.mask, "the log-probs")
    assert endings == {True, False}


def test_a_first_observation_that_differs_within_a_group(play):
    source = """
names = iter("xy")
async def flow(episode):
    episode.add_message("user", next(names))
    await episode.generate(max_new_tokens=1)
    return episode.seed
"""
    (group,) = play(source)
    texts = [group.prompt + marked(sample.trajectory).partition("[")[0] for sample in group.samples]
    assert texts == [f"<s>u:q<|end|>u:{name}<|end|>a:" for name in "xy"]
    assert len({sample.score.reward for sample in group.samples}) == 1


def test_what_the_reward_sees_of_an_episode(play, tmp_path):
    source = """
async def flow(episode):
    while True:
        try:
            await episode.generate(max_new_tokens=1)
        except Exception:
            pass
        episode.add_message("tool", str(episode.turns_left))

def reward(response, solution_str, messages, response_ids, finish_reason):
    print(json.dumps([response, solution_str, messages, response_ids, finish_reason]), file=LOG.open("a"), flush=True)
    return 0
"""
    play(source, workflow={"max_turns": 2}, rollout={"ignore_eos": True})
    for response, transcript, messages, ids, reason in read_jsonl(tmp_path / "log"):
        first, second = (tiny.TOKENS[token] for token in ids)
        assert (response, transcript, reason) == (second, f"{first}<|end|>t:1<|end|>a:{second}", "length")
        assert [message["content"] for message in messages] == ["q", first, "1", second, "0"]


def test_observations_have_room_and_a_limit_that_prevents_a_reward_is_named(play, capsys):
    source = """
async def flow(episode):
    for _ in range(3 + episode.answer):
        await episode.generate()
        episode.add_message("user", "a longer text than all turns")
    return 1
"""
    groups = play(source, rows=2, workflow={"max_turns": 3}, rollout={"max_new_tokens": 2})
    assert outcomes(groups) == [(1, None)] * 2 + [(0, "limit")] * 2
    assert "workflow.max_turns ended it before it returned a reward" in capsys.readouterr().err


def test_stop_strings_and_the_limit_on_tokens(play):
    source = """
async def flow(episode, stop):
    reply = await episode.generate(stop=stop)
    assert (reply.finish_reason == "stop") == reply.text.endswith(tuple(stop))
    try:
        while True:
            episode.add_text("..")
            await episode.generate()
    except workflows.LimitReached:
        return {"score": 1, "first": reply.finish_reason == "stop"}
"""
    settings = {"args": {"stop": list("abcdefghijklmno")}, "max_tokens": 15}
    (group,) = play(source, workflow=settings, rollout={"ignore_eos": True}, algorithm={"group_size": 16})
    assert {sample.score.parts["first"] for sample in group.samples} == {0, 1}
    assert {len(sample.trajectory.ids) for sample in group.samples} <= {13, 14, 15}


@pytest.mark.parametrize("wait", ["await asyncio.sleep(0.01)", "await asyncio.to_thread(time.sleep, 0.01)"])
def test_a_slow_episode_holds_up_neither_the_others_turns_nor_their_rewards(play, wait):
    """The first row goes on only when all others have been scored."""
    source = f"""
async def flow(episode):
    for _ in range(3):
        await episode.generate()
        while episode.answer == 0 and not (LOG.exists() and len(LOG.read_text()) >= 6):
            {wait}
        episode.add_message("tool", "more")

def reward():
    return LOG.open("ab", buffering=0).write(b".")
"""
    groups = play(source, rows=4, workflow={"timeout": 60})
    assert [(sample.turns, sample.score.reward) for group in groups for sample in group.samples] == 8 * [(3, 1)]


def test_episodes_at_once_can_be_limited(play):
    source = """
running = []
async def flow(episode):
    running.append(episode)
    count = len(running)
    await episode.generate()
    running.remove(episode)
    return count
"""
    assert (
        max(each.score.reward for group in play(source, 4, workflow={"concurrency": 3}) for each in group.samples) == 3
    )


def test_a_workflow_that_fails_or_hangs_cleans_up_and_is_wrong(play, tmp_path, capsys):
    source = """
async def flow(episode):
    try:
        if episode.answer != 5:
            await episode.generate()
        await asyncio.sleep(600 * (episode.answer == 2))
        return [lambda: 1, lambda: 1 / 0, None, lambda: float("nan"), exit, lambda: 1, lambda: None][episode.answer]()
    finally:
        await asyncio.sleep(0.01)
        LOG.open("ab", buffering=0).write(b".")
""".replace("exit", "__import__('sys').exit")
    groups = play(source, rows=7, workflow={"timeout": 2}, reward={"max_failure_ratio": 1})
    assert outcomes(groups)[::2] == [(1, None), (0, "error"), (0, "timeout"), *[(0, "error")] * 4]
    assert len((tmp_path / "log").read_text()) == 14
    assert re.search(
        r"(?s)10 of 14 samples have failed.*the workflow on .*line 2:.*ZeroDivision", capsys.readouterr().err
    )


ABANDONED = {
    "async def": "await episode.generate(); LOG.with_name('begun').touch(); await asyncio.sleep(600)",
    "def": "episode.generate(); LOG.with_name('begun').touch(); time.sleep(2); episode.generate(); time.sleep(600)",
}


@pytest.mark.parametrize("kind", ABANDONED)
def test_an_abandoned_rollout_lets_its_workflows_clean_up(play, tmp_path, kind):
    class Stop(StopRequest):
        def is_due(self):
            return (tmp_path / "begun").exists()

    source = f"{kind} flow(episode):\n  try: {ABANDONED[kind]}\n  finally: "
    source += "await asyncio.sleep(0.1); " * (kind == "async def") + "LOG.open('ab', buffering=0).write(b'.')"
    with pytest.raises(Stopped):
        play(source, stop=Stop())
    assert (tmp_path / "log").read_text() == ".."


def test_plain_functions_all_block_at_once_and_draw_what_async_ones_do(play):
    source = """
import threading
everyone = threading.Barrier(200)
def flow(episode):
    first = episode.generate()
    everyone.wait(120)
    episode.add_message("tool", "<|end|>" + first.text)
    return len(episode.generate().text)
"""
    awaited = source.replace("def flow", "async def flow").replace("episode.generate()", "(await episode.generate())")
    plain, expected = (play(each, rows=100) for each in (source, awaited.replace("everyone.wait(120)", "")))
    assert outcomes(plain) == outcomes(expected) and {failure for _, failure in outcomes(plain)} == {None}
    texts = [[marked(each.trajectory) for group in own for each in group.samples] for own in (plain, expected)]
    assert texts[0] == texts[1]


def test_a_plain_function_that_fails_hangs_or_hits_a_limit(play, capsys):
    source = """
def flow(episode):
    episode.generate()
    if episode.answer == 1:
        1 / 0
    if episode.answer == 2:
        time.sleep(4)
    if episode.answer == 3:
        return asyncio.sleep(0)
    while episode.answer in (2, 4):
        try:
            episode.add_text(".")
            episode.generate()
        except Exception:
            pass
    return 1
"""
    groups = play(source, rows=5, workflow={"timeout": 2, "max_turns": 2}, reward={"max_failure_ratio": 1})
    assert outcomes(groups)[::2] == [(1, None), (0, "error"), (0, "timeout"), (0, "error"), (0, "limit")]
    assert re.search(
        r'(?s)the workflow on .*line 2:.*user\.py", line \d+, in flow.*ZeroDivision', capsys.readouterr().err
    )


def test_a_stall_is_named_once_and_charged_only_to_its_own_episode(play, capsys):
    """Together they block for longer than the timeout. Only the last row's two episodes do so alone."""
    source = """
async def block():
    time.sleep(0.7)

async def flow(episode):
    await episode.generate()
    for _ in range(4 if episode.answer == 3 else 1):
        await asyncio.create_task(block())
    await asyncio.sleep(0.5)
    return 1
"""
    groups = play(source, rows=4, workflow={"timeout": 2.5})
    assert outcomes(groups) == [(1, None)] * 6 + [(0, "timeout")] * 2
    errors = capsys.readouterr().err
    assert errors.count("is blocking all other episodes") == 1 and "time.sleep(0.7)" in errors


@pytest.mark.parametrize(
    "deed",
    ["time.sleep(0.15)", "TASKS.append(asyncio.create_task(asyncio.sleep(30)))"],
    ids=["stalls the others", "leaves a task"],
)
def test_nothing_keeps_an_episode_that_has_ended(play, deed):
    """An episode that lived on would keep its tokens, and its routes on the replica."""
    source = f"""
TASKS = []

async def flow(episode):
    await episode.generate()
    {deed}
    return 1
"""
    episodes, begin = WeakSet(), EpisodeState.begin

    def note_and_begin(state, *args, **kwargs):
        episodes.add(state)
        begin(state, *args, **kwargs)

    with patch.object(EpisodeState, "begin", note_and_begin):
        assert outcomes(play(source)) == [(1, None)] * 2
    eventually(lambda: not episodes)


def test_a_later_turn_goes_to_the_replica_that_holds_its_prefix(play, tiny_model):
    source = (
        "def flow(episode):\n  for _ in range(4): episode.generate(); episode.add_message('user', 'on')\n  return 1"
    )
    play(source, rows=8, engines=(engines := [RecordingEngine(tiny_model) for _ in range(3)]))
    episodes = [Counter(each.stream[:3] for call in engine.submitted for each in call) for engine in engines]
    assert sum(map(len, episodes)) == 16 and all(set(turns.values()) == {4} for turns in episodes)


def test_a_workflow_that_blocks_all_others_is_shown(play):
    with pytest.raises(RunError, match=r"(?s)blocked all episodes.*time\.sleep\(3\)"):
        play("async def flow(episode): time.sleep(3)", workflow={"timeout": 0.5})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("time.sleep(600)", "did not return within reward.timeout=0.5"),
        ("__import__('os')._exit(3)", "ended its process"),
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "not a finite number"),
    ],
)
def test_a_reward_that_fails_gives_the_floor_and_one_that_always_does_stops_the_run(play, capsys, fault, message):
    settings = {"reward": {"timeout": 0.5}, "workflow": {"name": "simple"}}
    source = f"import time\ndef reward(answer): return -answer or {fault}"
    groups = play(source, rows=2, **settings)
    assert outcomes(groups) == [(-1, "timeout" if "sleep" in fault else "error")] * 2 + [(-1, None)] * 2
    assert re.search(
        rf"(?s)2 of 4 samples have .* count as wrong.*rows.jsonl, line 1:.*{message}", capsys.readouterr().err
    )
    with pytest.raises(RewardBroken, match=rf"(?s)all 2 sample.*{message}"):
        play(source, **settings)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def flow(episode): yield", "must return, not yield"),
        ("async def flow(episode, url): pass", "argument: 'url'"),
    ],
)
def test_a_bad_workflow_is_refused_at_the_start(play, source, message):
    with pytest.raises(UserError, match=message):
        play(source)


def test_the_calculator_answers_a_call_in_the_models_own_format(play, tiny_model, tmp_path):
    """The model has learned one call by heart."""
    template = tiny.TEMPLATE.replace(
        "<s>", "<s>{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    ).replace("<|end|>", "{% for call in message.tool_calls %}@@{{ call.function | tojson }}{% endfor %}<|end|>")
    call = '@@{"name":"calculator","arguments":{"expression":"6*7"}}<|end|>'
    text, model = f"<s>calculatoru:q<|end|>a:{call}t:42<|end|>a:42<|end|>", oracle.load(tiny_model)
    ids = torch.tensor([[tiny.TOKENS.index(token) for token in re.findall(r"<s>|<\|end\|>|.", text)]])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    while (loss := model(ids, labels=ids).loss) > 0.01:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "model")
    blocks = {"model": {"chat_template": template}, "rollout": {"max_new_tokens": 80, "temperature": 0.1}}
    source = "def reward(response): return response == '42'"
    (group,) = play(source, engines=[RecordingEngine(tmp_path / "model")], workflow={"name": "calculator"}, **blocks)
    for sample in group.samples:
        assert (marked(sample.trajectory), sample.score.reward) == (f"[{call}]t:42<|end|>a:[42<|end|>]", 1)
