"""The workflow `command`, with real programs."""

import asyncio
import datetime
import decimal
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from rlcore.config.schema.tasks import WorkflowConfig
from rlcore.config.sets import generated_sets
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.errors import UserError
from rlcore.rewards.results import Value
from rlcore.run.identity import fingerprints
from rlcore.workflows import supervisor
from rlcore.workflows.builtin import WORKFLOWS, workflow_of
from rlcore.workflows.command import command
from rlcore.workflows.running import run_workflow
from tests.support.agents import eventually
from tests.support.runs import write_jsonl
from tests.support.tasks import RecordingEngine, recipe_of, roll_out
from tools.scripted_episodes import play

# It speaks HTTP by itself, because importing a client takes a second.
ASK = """
import json, os, socket, sys
def ask():
    host, port = os.environ["OPENAI_BASE_URL"].split("/")[2].split(":")
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]})
    head = f"Authorization: Bearer {os.environ['OPENAI_API_KEY']}\\r\\nContent-Length: {len(body)}"
    link = socket.create_connection((host, port))
    link.sendall(f"POST /v1/chat/completions HTTP/1.0\\r\\n{head}\\r\\n\\r\\n{body}".encode())
    return json.loads(link.makefile().readlines()[-1])["choices"][0]["message"]["content"]
"""
# A child, and a daemon in a session of its own whose parent has gone. Both hold the program's outputs open.
LEAVES_PROCESSES = "sleep 600 & echo $! >> ids; (setsid sleep 600 & echo $! >> ids); echo $$ >> ids; "


@pytest.fixture
def run(tmp_path, model_of):
    def result_of(source, row=None, model=None, **limits):
        (tmp_path / "agent.py").write_text(ASK + source)
        state = (model or model_of(lambda _: "ok")).episode(row, **limits)
        return play(command, [state], args={"run": "python -S agent.py", "cwd": tmp_path})[0]

    return result_of


def started(folder):
    file = folder / "ids"
    return list(map(int, file.read_text().split())) if file.exists() else []


def have_ended(folder):
    assert len(started(folder)) == 3
    return not any(map(psutil.pid_exists, started(folder)))


def test_a_row_arrives_as_json_and_no_real_key_does(run, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_ADMIN_KEY", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, "the real one")
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    text = "$(touch x); `touch x` \ud83d \0\n" * 20_000
    row = {"text": text, "day": datetime.date(2020, 1, 2), "raw": b"\xff", "odd": [float("nan"), np.float32("inf")]}
    row |= {"array": np.arange(2), "price": decimal.Decimal("1.10"), "map": {1: (2,)}}
    source = "ask(); json.dump([json.load(sys.stdin), dict(os.environ), sys.executable], open('seen', 'w'))"
    assert run(source, row) is None
    got, variables, python = json.loads((tmp_path / "seen").read_text())
    assert got.pop("text") == text and not (tmp_path / "x").exists()
    assert got == {
        "day": "2020-01-02",
        "raw": "/w==",
        "odd": [None] * 2,
        "array": [0, 1],
        "price": "1.10",
        "map": {"1": [2]},
    }
    assert "the real one" not in variables.values() and python == sys.executable
    assert variables["PATH"].startswith(os.path.dirname(sys.executable))  # noqa: PTH120
    assert all(variables[f"OPENAI_{name}"] == variables[f"ANTHROPIC_{name}"] for name in ("BASE_URL", "API_KEY"))


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ('{"reward": 0.5, "steps": 3, "log": [1], "score": 9, "turn_rewards": [2]}\n\n', Value(0.5, {"steps": 3}, [2])),
        ('{"reward": 1}\ndone', None),
        ('{"answer": 1}', None),
    ],
)
def test_the_last_line_may_hold_the_reward(run, printed, expected):
    source = f"ask(); [print('x' * 2**20, file=own) for own in [sys.stdout, sys.stderr] * 20]; print({printed!r})"
    assert run(source, {"never read": "x" * 2**20}) == expected


@pytest.mark.parametrize(
    ("source", "kind", "reason"),
    [
        (
            "ask(); sys.exit('bad ' + os.environ['OPENAI_API_KEY'])",
            "error",
            "status 1. Its standard error ends with:\nbad ***",
        ),
        ("ask(); print('{\"reward\": 1}', flush=True); os.kill(os.getpid(), 9)", "error", "it was killed"),
        ("ask(); print('{\"reward\": NaN}')", "error", "not a finite number"),
        ("sys.exit(75)", "unavailable", "status 75"),
        ("print('{\"reward\": 1}')", "error", "it never called the model at OPENAI_BASE_URL"),
    ],
)
def test_a_failure_says_why(run, source, kind, reason):
    failure = run(source)
    assert failure.kind == kind and reason in failure.reason


@pytest.mark.parametrize(
    ("reply", "printed"),
    [
        ('{"\\u0072eward": 1000}', "ask()"),
        ('Done: {"b":2, "reward":1e3}', "json.dumps(json.loads(ask()[6:]), sort_keys=True)"),
        ('{"turn_rewards": [5]}', "ask()"),
    ],
)
def test_the_model_cannot_write_its_own_reward(run, model_of, reply, printed):
    failure = run(f"print({printed})", model=model_of([reply]))
    assert failure.kind == "error" and "is the model's own text" in failure.reason
    assert run("ask(); print('{\"reward\": 0.5}')", model=model_of([reply])).reward == 0.5


def test_a_program_that_dies_of_a_limit_has_not_failed(run):
    assert run("while True: ask()", max_turns=2) is None
    failure = run("ask()", max_length=3)
    assert failure.kind == "error" and "its first context filled" in failure.reason, "the model is not the cause"


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("exit 3", "status 3"),
        ("wait", "workflow.timeout"),
        ("kill -9 0", "killed"),
        ("kill -9 $PPID; wait", "supervisor"),
    ],
)
def test_all_that_a_program_started_ends_with_it(tmp_path, model_of, ending, reason):
    args = {"run": ["sh", "-c", LEAVES_PROCESSES + ending], "cwd": tmp_path}
    (failure,) = play(command, [model_of([]).episode()], args=args, timeout=2 if ending == "wait" else 60)
    assert reason in failure.reason and have_ended(tmp_path)


@pytest.mark.faults
def test_a_stopped_run_lets_a_program_clean_up_and_then_kills_it(tmp_path, model_of):
    script = f"trap 'sleep 0.2; touch cleaned' TERM; {LEAVES_PROCESSES} while true; do sleep 0.1; done"
    config = WorkflowConfig(args={"run": ["sh", "-c", script], "cwd": tmp_path})

    async def stop():
        playing = asyncio.create_task(run_workflow(WORKFLOWS["command"], model_of([]).episode(), config))
        await asyncio.to_thread(eventually, lambda: len(started(tmp_path)) == 3)
        playing.cancel()
        await asyncio.wait([playing])

    asyncio.run(stop())
    assert have_ended(tmp_path) and (tmp_path / "cleaned").exists()


@pytest.mark.faults
@pytest.mark.parametrize("with_its_children", [False, True], ids=["alone", "as Ray ends a worker"])
def test_programs_end_when_rlcore_is_killed(tmp_path, with_its_children):
    order = ["/bin/sh", "-c", LEAVES_PROCESSES + "wait"], str(tmp_path), {}, b"{}"
    source = f"import types, rlcore.workflows.command as c; c._supervised({order!r}, types.SimpleNamespace(at_end=id))"
    with subprocess.Popen([sys.executable, "-c", source]) as rlcore:
        try:
            eventually(lambda: len(started(tmp_path)) == 3, 120)
            for child in psutil.Process(rlcore.pid).children() * with_its_children:
                child.kill()
        finally:
            rlcore.kill()
    eventually(lambda: have_ended(tmp_path), supervisor.GRACE_SECONDS)


def test_a_killed_agent_harms_no_other_episode(tmp_path, model_of):
    (tmp_path / "agent.py").write_text(
        ASK + "open(f'{os.getpid()}.id', 'w'); print(json.dumps({'reward': int(ask())}))"
    )
    model = model_of(lambda _: None)
    states = [model.episode() for _ in range(3)]

    def kill_one():
        eventually(lambda: len(model.requests) == 3)
        os.kill(int(next(tmp_path.glob("*.id")).stem), signal.SIGKILL)
        eventually(lambda: any(request.future.cancelled() for request in model.requests))
        for request in model.requests:
            if not request.future.cancelled():
                model.finish(request, "7")

    threading.Thread(target=kill_one).start()
    results = play(command, states, args={"run": "python -S agent.py", "cwd": tmp_path})
    ends = [(len(state.tree.turns), getattr(own, "reward", None)) for state, own in zip(states, results, strict=True)]
    assert sorted(ends) == [(0, None), (1, 7), (1, 7)]


@pytest.fixture
def recipe_with(tmp_path, tiny_model, monkeypatch):
    def recipe(line, **blocks):
        monkeypatch.chdir(tmp_path)
        data = {"path": str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "1"}]))}
        return recipe_of(tmp_path, tiny_model, data=data, workflow={"name": "command", "args": {"run": line}}, **blocks)

    return recipe


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("no-such-agent --fast", "there is no program 'no-such-agent' on PATH"),
        ("./agent", "there is no program './agent' in /"),
        ("python -u missing.py", "there is no file /.*/missing.py"),
        (
            "cd x && python agent.py",
            "it uses shell syntax, but rlcore runs it without a shell; write sh -c 'cd x && python agent.py'",
        ),
        ("python 'agent.py", "it cannot be split"),
    ],
)
def test_a_program_that_cannot_run_is_refused_at_the_start(recipe_with, line, message):
    with pytest.raises(UserError, match=f"workflow.args.run: {message}"):
        workflow_of(generated_sets(recipe_with(line))[0], {})


def test_a_machine_runs_only_as_many_programs_as_it_can_hold(recipe_with, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("rlcore.workflows.command.host_memory", lambda: 2**29)
    source = "os.mkdir('alone'); ask(); os.rmdir('alone'); print('{\"reward\": 1}')"
    (tmp_path / "agent.py").write_text(ASK + source)
    recipe = recipe_with("python -S agent.py", reward={"name": None}, algorithm={"group_size": 4})
    (group,) = roll_out(recipe, RecordingEngine(tiny_model))
    assert [sample.score.reward for sample in group.samples] == [1] * 4


def test_a_resume_notices_an_edit_of_the_script_but_not_a_move(recipe_with, tmp_path):
    def fingerprint(folder, tool):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "agent.py").write_text("import tool")
        (tmp_path / folder / "tool.py").write_text(tool)
        recipe = recipe_with("python agent.py")
        recipe = recipe.with_values({"workflow.args": recipe.workflow.args | {"cwd": str(tmp_path / folder)}})
        return fingerprints(recipe, CodeSnapshot(), {}, None)["workflow.args"]

    assert fingerprint("a", "x = 1") == fingerprint("b", "x = 1  # moved") != fingerprint("c", "x = 2")


def test_the_recipes_reward_scores_a_program_that_gives_none_from_any_folder(recipe_with, tmp_path, tiny_model):
    (tmp_path / "agent.py").write_text(ASK + "assert sys.argv[1] == '|'; ask(); ask()")
    (tmp_path / "own.py").write_text("def reward(messages): return len(messages)")
    recipe = recipe_with("python -S agent.py '|'", reward={"name": "own.py:reward"})
    os.chdir("/")
    (group,) = roll_out(recipe, RecordingEngine(tiny_model))
    assert [(sample.score.reward, sample.turns) for sample in group.samples] == [(2, 2)] * 2
    assert "endpoint" not in [thread.name for thread in threading.enumerate()]
