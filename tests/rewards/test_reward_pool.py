"""Users' rewards, in their real processes."""

import asyncio
import http.server
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError
from rlcore.core.stop import Stopped, StopRequest
from rlcore.core.trajectory import Score
from rlcore.rewards.function import RewardInputs
from rlcore.rewards.scorer import RewardScorer
from rlcore.run.data import reward_pool
from tests.support.tasks import recipe_of, user_file

EVAL = "def reward(response): return eval(response)"


def inputs(response, **changes):
    return replace(RewardInputs("question", response, 3, {"level": 2}, [], "stop", [7, 8], response, "sums"), **changes)


@pytest.fixture
def scorer_of(tmp_path):
    with ExitStack() as stack:

        def start(source, file="reward.py", **settings):
            reward = {"name": user_file(tmp_path, source, file)("reward")} | settings
            recipe = recipe_of(tmp_path, "model", data={"path": "rows"}, reward=reward)
            rule = RewardScorer(*training_sets(recipe), stack.enter_context(reward_pool(recipe)))
            return lambda *batch: asyncio.run(
                rule.score([inputs(each) if isinstance(each, str) else each for each in batch])
            )

        yield start


def test_a_file_called_math_imports_its_neighbour_and_gets_the_arguments_it_names(scorer_of, tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 100")
    result = "helper.BONUS + math.pow(answer, row['level']) * scale"
    source = f"import math, helper\ndef reward(row, answer, scale): return {result}"
    assert scorer_of(source, "math.py", args={"scale": 2})("") == [Score(118.0)]


@pytest.mark.parametrize("kind", ["", "async "])
def test_what_a_reward_may_return(scorer_of, kind):
    returns = {
        "True": Score(1.0),
        "{'score': 2, 'size': 5, 'pred': 'x'}": Score(2.0, {"size": 5.0}),
        "{'a': 2, 'b': 0.5}": Score(2.5, {"a": 2.0, "b": 0.5}),
        "__import__('signal').signal(14, print) and 0 or 7": Score(7.0),
    }
    assert scorer_of(kind + EVAL)(*returns) == list(returns.values())


def test_verl(scorer_of):
    source = """
def reward(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    assert (data_source, extra_info, kwargs) == ("sums", {"index": 4}, {})
    return {"score": -1, "acc": solution_str == str(ground_truth), "pred": solution_str}
"""
    assert scorer_of(source)(inputs("3", row={"extra_info": {"index": 4}})) == [Score(-1, {"accuracy": 1, "acc": 1})]


def test_trl(scorer_of):
    source = """
def reward(prompts, completions, level, completion_ids, trainer_state, log_metric, **kwargs):
    assert prompts == ["question", [{"content": "q"}], "question"] and completion_ids == 3 * [[7, 8]]
    assert completions == ["a", [{"content": "b"}], "c"] and kwargs["topic"] == [None, "x", None]
    log_metric("done", trainer_state.global_step / trainer_state.max_steps)
    return level
"""
    chat = inputs("b", messages=[{"content": "q"}, {"content": "b"}], prompt_messages=1, row={"level": 5, "topic": "x"})
    first, second, third = scorer_of(source)(inputs("a", step=(1, 4)), chat, inputs("c", row={}))
    assert (first, second) == (Score(2, {"done": 0.25}), Score(5, {"done": 0.25})) and "returned None" in third.reason


def test_a_batch_of_the_wrong_length_fails(scorer_of):
    assert all("not a list of 2" in each.reason for each in scorer_of("def reward(completions): return [1]")("a", "b"))


def test_parts_are_weighted_and_each_is_logged(scorer_of, tmp_path):
    source = "def reward(response): return 10\ndef some(completions): return [None, {'score': 4, 'n': 1}]"
    parts = {
        "exact": {"weight": 2},
        "short": {"name": "length_penalty", "args": {"limit": 8}, "weight": 0},
        "some": {"name": f"{tmp_path}/reward.py:some", "weight": -0.5},
    }
    assert scorer_of(source, parts=parts)("3", "4") == [
        Score(12, {"reward": 10, "exact": 1, "accuracy": 1, "short": -0.25}),
        Score(8, {"reward": 10, "exact": 0, "accuracy": 0, "short": -0.25, "some": 4, "some/n": 1}),
    ]


def test_a_failure_is_reported_and_the_next_call_works(scorer_of):
    scorer = scorer_of(EVAL, timeout=2)
    reasons = {
        "1 / 0": "ZeroDivisionError",
        "float('nan')": "not a finite number",
        "None": "not a finite number",
        "'1'": "not a finite number",
        "{'pred': 'x'}": "must hold at least one number",
        "{'accuracy': None, 'format': 0.1}": "no None",
        "__import__('time').sleep(600)": "did not return within reward.timeout=2",
        "__import__('os')._exit(3)": "with status 3",
        "__import__('ctypes').string_at(0)": "with status -11",
    }
    for expression, reason in reasons.items():
        assert reason in scorer(expression)[0].reason
        assert scorer("1") == [Score(1.0)]


def test_an_http_judge_is_called_in_parallel_and_again_after_an_error(scorer_of):
    together, seen = threading.Barrier(3, timeout=60), set()

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if is_first := self.path not in seen:
                seen.add(self.path)
                together.wait()
            self.send_response(503 if is_first else 200)
            self.end_headers()
            self.wfile.write(self.path[1:].encode())

    source = """
import asyncio, os, urllib.request

async def reward(response, url):
    reply = await asyncio.to_thread(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, url + response)
    return {"score": float(reply.read()), "process": os.getpid()}
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            args = {"url": f"http://127.0.0.1:{server.server_port}/"}
            scores = scorer_of(source, args=args, concurrency=3, retries=1, retry_seconds=0.01)(*"123456")
        finally:
            server.shutdown()
    assert [score.reward for score in scores] == [1, 2, 3, 4, 5, 6]
    assert len({score.parts["process"] for score in scores}) <= 3


def test_a_deadline_also_ends_what_the_reward_has_started(scorer_of, tmp_path):
    source = "import subprocess\ndef reward(response):\n  child = subprocess.Popen(['sleep', '600'])\n"
    scorer_of(source + "  print(child.pid, file=open(response, 'w'), flush=True)\n  child.wait()", timeout=2)(
        f"{tmp_path}/pid"
    )
    assert_ends(int((tmp_path / "pid").read_text()))


def assert_ends(pid):
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


UNGUARDED_SCRIPT = """
import asyncio, sys
from rlcore.config.schema.tasks import RewardConfig
from rlcore.config.sets import RewardPart
from rlcore.rewards.function import RewardInputs
from rlcore.rewards.pool import RewardPool

part = RewardPart("reward", None, sys.argv[1], {}, weight=1.0)
with RewardPool([part], RewardConfig(timeout=600)) as pool:
    asyncio.run(pool.call(part, [RewardInputs("", "", "", {}, [], "stop")]))
"""


def test_a_reward_that_holds_the_gil_and_its_child_die_with_a_killed_controller(tmp_path):
    source = """
import os, subprocess

def reward():
    print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
    return sum(range(10**11))
"""
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    words = [sys.executable, tmp_path / "script.py", user_file(tmp_path, source)("reward")]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=variables) as controller:
        reward, its_child = map(int, controller.stdout.readline().split())
        controller.kill()
    assert_ends(reward)
    assert_ends(its_child)


def test_a_stop_ends_the_wait_for_a_slow_import(tmp_path):
    reward = {"name": user_file(tmp_path, "import time; time.sleep(600)")("reward")}
    recipe, before = recipe_of(tmp_path, "model", data={"path": "rows"}, reward=reward), psutil.Process().children()
    with pytest.raises(Stopped), reward_pool(recipe, StopRequest(at=time.time() + 0.3)):
        pass
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("ids", [[7, 2**20], np.int32([7, 2**20]), np.int64([7, 0, 2**20])[::2]], ids=str)
def test_token_ids_arrive_as_a_list_in_a_process_without_numpy(scorer_of, tmp_path, ids):
    source = """
import sys
def reward(response_ids): return repr(response_ids) == "[7, 1048576]" and "numpy" not in sys.modules
def trl(completions, **kwargs): return [repr(kwargs["completion_ids"]) == "[[7, 1048576]]"]
"""
    score = scorer_of(source, parts={"trl": {"name": f"{tmp_path}/reward.py:trl"}})
    assert score(inputs("", response_ids=ids))[0].reward == 2


def test_a_quick_reward_has_one_process_and_gets_only_what_it_names(scorer_of):
    score = scorer_of("import os\ndef reward(response): return os.getpid()")
    unpicklable = inputs("", row={"lock": threading.Lock()})
    assert len({each.reward for _ in range(20) for each in score(unpicklable, unpicklable)}) == 1


def test_a_cancelled_call_spoils_no_later_one(tmp_path):
    reward = {"name": user_file(tmp_path, EVAL)("reward"), "concurrency": 1}
    recipe = recipe_of(tmp_path, "model", data={"path": "rows"}, reward=reward)
    with reward_pool(recipe) as pool:
        rule = RewardScorer(*training_sets(recipe), pool)
        slow = inputs("__import__('time').sleep(0.3) or 1")
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(rule.score([slow, slow]), 0.1))
        assert asyncio.run(rule.score([inputs("2")])) == [Score(2.0)]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def rewards(response): return 1", {}, "has no function 'reward'; did you mean rewards?"),
        ("def reward(completion): return 1", {}, "missing a required argument: 'completion'"),
        ("def reward(:", {}, "SyntaxError"),
        ("import not_installed", {}, "No module named 'not_installed'"),
        ("import os; os._exit(4)", {}, "reward.py:reward: it ended its process, with status 4"),
        (EVAL, {"parts": {"length_penalty": {}}}, "missing a required argument: 'limit'"),
        (EVAL, {"parts": {"length_penalty": {"args": {"limit": 0}}}}, "length_penalty.args do not fit"),
    ],
)
def test_a_broken_reward_is_refused_at_the_start(scorer_of, source, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        scorer_of(source, **settings)


@pytest.mark.parametrize("client", ["urllib.request.urlopen(url)", "requests.get(url).raise_for_status()"])
def test_an_outage_is_told_from_the_replys_own_fault(scorer_of, client):
    class Judge(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:]))

    source = f"import requests, urllib.request\ndef reward(response):\n  url = response\n  {client}"
    score = scorer_of(source, retries=0)
    with http.server.HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        failures = score(*(f"{url}/{status}" for status in (400, 429, 503)))
        server.shutdown()
    assert [each.kind for each in [*failures, *score(f"{url}/200")]] == ["error", *["unavailable"] * 3]


def test_a_reward_may_say_that_the_reply_is_not_to_blame(scorer_of):
    source = "from rlcore import rewards\ndef reward(): raise rewards.Unavailable('no sandbox')"
    assert scorer_of(source, retries=0)("")[0].kind == "unavailable"


def test_a_value_that_cannot_be_used_is_an_error(scorer_of):
    returned = ["float('nan')", "1e300", "'1'", "[1]", "{'score': 'high'}", "{}"]
    assert [each.kind for each in scorer_of(EVAL, retries=0)(*returned)] == ["error"] * len(returned)
    assert scorer_of(EVAL)("{'score': 1, 'spread': float('nan')}") == [Score(1.0)]
