import io
import json
import re
import shutil
from functools import partial

import pytest

from rlcore.cli.main import main
from rlcore.commands.reply_forms import forms_asked_for
from tests.support.runs import rlcore, write_jsonl
from tests.support.tasks import user_file

ROWS = [{"prompt": "x" * size, "answer": size} for size in range(1, 101)]


@pytest.fixture
def check(tiny_model, tmp_path, capsys, monkeypatch):
    """The model has no weights."""
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    recipe = {"model": {"path": "model"}, "data": {"path": "rows.jsonl"}, "reward": {"name": "exact"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))

    def run(rows, *words, status=0):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        assert main(["check", "mine.yaml", *words]) == status
        return [text.replace(f"{tmp_path}/", "") for text in capsys.readouterr()]

    return run


def test_a_healthy_recipe(check, tmp_path):
    out, err = check(ROWS, "data.system_prompt=be", "train.epochs=2", "--show=2")
    assert "shortest 12, median 61, 90% 101, 99% 110, longest 111" in out
    assert "line 2: 13 tokens, with the answer 2\n<s>s:be<|end|>u:xx<|end|>a:▌" in out and "line 3" not in out
    assert "100 reference answer(s) from answer get 1 on average; a wrong reply gets 0" in out
    assert "7 steps = 2.24 epochs" in out and err == "" and not (tmp_path / "runs").exists()


def test_it_goes_on_past_bad_rows_to_list_them(check):
    out, err = check([{"prompt": " "}, *ROWS, {"prompt": "a", "answer": ""}], "data.max_prompt_tokens=104", status=2)
    assert re.findall(r"^    rows.jsonl, line (\d+)", out, re.MULTILINE) == ["100", "101", "1", "102"]
    assert "2 row(s) that are not valid" in err and "2 row(s) that are too long" in err
    assert "drop_overlong" not in check(ROWS, "data.max_prompt_tokens=2", status=2)[1]  # it would leave no row
    assert "2 over-long row(s) are left out" in check(ROWS, "data.max_prompt_tokens=104", "data.drop_overlong=true")[1]


def test_duplicates_and_held_out_prompts_that_are_trained_on(check, tmp_path):
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": prompt, "answer": 0} for prompt in ("new", " XX")])
    _, err = check(ROWS + ROWS[:3], "eval.sets.test.path=test.jsonl", "eval.sets.test.system_prompt=other")
    assert "data: 3 row(s) repeat" in err and "1 prompt(s) are also in data, first test.jsonl, line 2" in err


@pytest.mark.parametrize(
    ("result", "status", "message"),
    [
        ("solution_str == f'#### {ground_truth}'", 0, "written as '#### ANSWER', get 1 on average"),
        ("solution_str == ground_truth", 0, "the column answer holds numbers and the reward compares text"),
        ("solution_str.startswith('####')", 0, "does not prefer the reference answers"),
        ("solution_str != str(ground_truth) and 'know' not in solution_str", 0, "does not prefer the reference"),
        ("int(solution_str.split(':')[1]) == ground_truth", 0, "fails on a reply without an answer"),
        ("solution_str == str(ground_truth) != '7'", 0, "1 reference answer(s) do not pass, first rows.jsonl, line 7"),
        ("extra_info['index']", 2, "KeyError: 'index'"),
    ],
)
def test_the_reward_is_tried(check, tmp_path, result, status, message):
    named = user_file(tmp_path, f"def score(solution_str, ground_truth, extra_info): return {result}")
    assert message in "".join(check(ROWS, f"reward.name={named('score')}", status=status))


SCORER = """
import re

def score(response, answer, pattern):
    found = re.search(pattern, response)
    return float(bool(found) and found[1] == str(answer))
"""


def test_a_reward_with_a_form_of_its_own_is_no_false_alarm(check, tmp_path):
    def tried(pattern, *words):
        reward = f"reward.name={user_file(tmp_path, SCORER)('score')}", f"reward.args.pattern='{pattern}'"
        return check(ROWS[:9], *reward, *words)

    out, err = tried(r"Answer: (\d+)")
    assert "written as 'Answer: ANSWER', get 1 on average; a wrong reply gets 0" in out and err == ""
    out, err = tried(r"TOTAL=(\d+)", "data.system_prompt=End with TOTAL=X")
    assert "written as 'TOTAL=ANSWER', get 1 on average" in out and "UNCONFIRMED" not in out and err == ""
    out, err = tried(r"TOTAL=(\d+)")
    assert "UNCONFIRMED" in out and "--reply" in out and err == ""
    assert "does not prefer the reference answers" in tried(r"TOTAL=(\d+)", "--reply", "SUM=ANSWER")[1]


@pytest.mark.parametrize(
    ("prompt", "form"),
    [
        ('Put it on the last line, as "Final Answer: $Answer" (without quotes).', "Final Answer: %s"),
        ("What's 2 + 2? End with\nRESULT = <number>", "RESULT = %s"),
        ("Reply with `[[X]]`, and don't explain.", "[[%s]]"),
        ('Give the sum after "=>".', "=> %s"),
        ("Use <plan>...</plan> and <out>...</out>.", "<plan>Let me see.</plan>\n<out>%s</out>"),
    ],
)
def test_the_form_that_a_prompt_asks_for(prompt, form):
    assert form in forms_asked_for(prompt)


@pytest.mark.parametrize(
    ("function", "column", "is_confirmed"),
    [
        ("(response, answer): return 0", "answer", False),
        ("(response, answer): return 1", "answer", False),
        ("(response): return 0", "answer", False),
        ("(response, row): return 0", "tests", False),
        ("(response): return response.startswith('####')", "answer", True),
        ("(response, answer): return 0.5 * (response == str(answer))", "answer", True),
    ],
)
def test_the_last_line_doubts_a_constant_reward(check, tmp_path, function, column, is_confirmed):
    rows = [{"prompt": row["prompt"], column: row["answer"]} for row in ROWS[:4]]
    out, _ = check(rows, f"reward.name={user_file(tmp_path, f'def score{function}')('score')}")
    assert out.endswith("are valid.\n" if is_confirmed else "but the reward is UNCONFIRMED for data; see above.\n")


def test_a_reward_that_ignores_the_answers_is_not_compared_on_them(check):
    assert check(ROWS[:9], "reward.name=length_penalty", "reward.args.limit=9")[1] == ""


def test_answers_that_the_reward_may_misread(check, tmp_path):
    rows = [{"prompt": "a", "answer": answer} for answer in ("Paris", "about 18", "So it is 18.")]
    assert "1 answer(s) with a number in them are compared as text" in check(rows, "reward.name=math")[1]
    named = user_file(tmp_path, "def score(response, answer): return response == answer")
    _, err = check([*rows, {"prompt": "b", "answer": " "}], f"reward.name={named('score')}")
    assert "1 row(s) have none; first rows.jsonl, line 4" in err


def test_a_terminal_that_shows_only_ascii(check, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    check([{"prompt": "a", "answer": "café"}])
    assert rb"with the answer 'caf\xe9'" in terminal.buffer.getvalue()


def test_examples_show_what_is_trained_on(check):
    out, _ = check([{"prompt": "a", "completion": "b"}], "algorithm.name=sft", "reward.name=null")
    assert "<s>u:a<|end|>a:⟦b<|end|>⟧" in out


BRANCHES = """
def flow(episode, turns=1, score=1):
    for _ in range(turns):
        other = episode.branch()
        episode.generate(max_new_tokens=1)
        other.add_message("user", "b")
        other.generate(max_new_tokens=1)
        return {"score": score, "turn_rewards": [0.5, 0]}
"""


def test_an_episode_is_played_and_shown_as_a_tree(check, tmp_path):
    workflow = f"workflow.name={user_file(tmp_path, BRANCHES)('flow')}"
    assert "an episode" not in check(ROWS[:1], workflow, "--play=0")[0]
    play = partial(rlcore, "check", "mine.yaml", workflow, cwd=tmp_path)  # a rank changes its process's settings
    out = play().stdout
    assert "A tiny random model plays" in out and "2 turn(s) in 2 branch(es), with the 2 trained tokens" in out
    tree = (
        r"<s>u:x<\|end\|>a:⟦.+⟧\n├─ branch 2 leaves the prompt after 5 tokens, at '<s>u:x<\|end\|>'\nu:b<\|end\|>a:⟦.+⟧"
    )
    assert re.search(tree + r"\n--- its reward is 1.5, of which the turns have earned \[0.5, 0.0]", out, re.DOTALL)
    assert "failed before its first turn" in play("workflow.args.turns=0", status=2).stderr
    assert "it has FAILED" in play("workflow.args.score=x").stdout


def test_a_row_without_a_prompt_is_shown_as_it_is(check):
    out, _ = check([{"task": "x", "answer": 1}], "workflow.name=command", "workflow.args.run=python", "--play=0")
    assert (
        "line 1: the workflow writes the prompts, and gets the row {'task': 'x', 'answer': 1}" in out and "▌" not in out
    )


def test_distillation_reads_only_the_prompts(check):
    rows = [{"prompt": "x", "Answer": 1}, {"prompt": "xx"}]
    out, err = check(rows, "algorithm.name=distill", "teacher.path=model", "reward.name=null")
    assert "line 1: 7 tokens\n" in out and "  reward " not in out and err == ""
    assert "method  distill: no reward; loss clipped at -0.2/+0.2, by token; sampled KL 1 from the teacher" in out


def test_distillation_says_how_to_drop_the_recipes_reward(check):
    assert "set reward.name=null" in check(ROWS, "algorithm.name=distill", "teacher.path=model", status=2)[1]


def test_a_table_of_prompts_alone_does_not_lose_a_comma(check, tmp_path):
    (tmp_path / "prompts.csv").write_text('prompt\n"a, b"\nDear Sir,\n')
    settings = ["algorithm.name=distill", "teacher.path=model", "reward.name=null", "data.path=prompts.csv"]
    assert "line 3 has a ',', and prompt is the only column" in check([], *settings, status=2)[1]
    out, _ = check([], *settings, "data.separator=tab", "--show=2")
    assert "u:a, b<|end|>" in out and "u:Dear Sir,<|end|>" in out


@pytest.mark.parametrize("key", ["model.path", "teacher.path"])
def test_a_run_in_place_of_its_model(check, tmp_path, key):
    shutil.copytree(tmp_path / "model", tmp_path / "run/final")
    _, err = check(ROWS, "algorithm.teacher_coef=1", "teacher.path=model", f"{key}=run", status=2)
    assert f"{key}: run holds a run; its trained model is run/final" in err
