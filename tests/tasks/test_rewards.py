import re
from contextlib import ExitStack

import pytest
from rlcore.tasks.reward_function import RewardInputs
from rlcore.tasks.scorer import Scorer

from rlcore import rewards
from rlcore.config.schema import RewardConfig
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Score

SOLUTION = "She has 2 * 617 = <<2*617=1234>>1,234 eggs.\n#### 1,234"


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("#### 1234", SOLUTION, 1),
        ("First 617, so she has 1,234 eggs.", SOLUTION, 1),
        ("1234 is wrong.\n#### 617", SOLUTION, 0),
        (r"\boxed{1234} of 9", SOLUTION, 1),
        (r"It is $\frac{1}{2}$", 0.5, 1),
        ("0.5", r"\frac{1}{2}", 1),
        ("The answer is 0", 0, 1),
        ("-3", 3, 0),
        ("", 0, 0),
        ("4", [3, 4], 1),
        ("<think>2+3</think>\n<answer>18</answer>", 18, 1),
        ("#### <18>", 18, 1),
        ("#### 18 ####", 18, 1),
        ("The answer is 18.\n####", 18, 1),
        ("So \\boxed{18}\n#### Done", 18, 1),
        ("It is -$5", -5, 1),
        ("So 5", "She has two and three, so the answer is 5.", 1),
        ("$1+x$", "x+1", 1),
        ("It is 2020", "2024-01-03", 0),
        ("#### 2024-01-03", "2024-01-03", 1),
        ("It is 1/3", "10:30", 0),
        (r"\boxed{listen}", "silent", 0),
        ("It is 5", "Chapter 5 of the book", 0),
        ("The answer is Paris", "Paris", 1),
        ("The answer is (B).", "B", 1),
        ("yes.", "Yes", 1),
        ("#### 12 eggs\nNext, 5 more", 12, 1),
        ("#### 2. Add\nThe sum is 12", 12, 1),
        ("#### Step 1\nAdd them.\nThe sum is 12", 12, 1),
    ],
)
def test_math(response, answer, score):
    assert rewards.math(response=response, answer=answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"), [(" 43\n", 43, 1), ("43.", "43", 0), ("", "", 1), ("0", 0, 1)]
)
def test_exact(response, answer, score):
    assert rewards.exact(response=response, answer=answer) == score


def inputs(response):
    return RewardInputs("question", response, 3, {"level": 2}, [], "stop")


@pytest.fixture
def scorer_of(tmp_path):
    with ExitStack() as stack:

        def start(source, file="reward.py", **settings):
            (tmp_path / file).write_text(source)
            return stack.enter_context(Scorer(RewardConfig(f"{tmp_path / file}:reward", **settings)))

        yield start


def test_a_file_called_math_imports_its_neighbour_and_gets_the_arguments_it_names(scorer_of, tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 100")
    result = "helper.BONUS + math.pow(answer, row['level']) * scale"
    source = f"import math, helper\ndef reward(row, answer, scale): return {result}"
    assert scorer_of(source, "math.py", args={"scale": 2}).score(inputs("")) == Score(118.0)


def test_what_a_reward_may_return(scorer_of):
    scorer = scorer_of("def reward(response): return eval(response)")
    assert scorer.score(inputs("True")) == Score(1.0)
    assert scorer.score(inputs("{'score': 2, 'size': 5, 'pred': 'x'}")) == Score(2.0, {"size": 5.0})
    assert scorer.score(inputs("{'a': 2, 'b': 0.5}")) == Score(2.5, {"a": 2.0, "b": 0.5})
    assert scorer.score(inputs("__import__('signal').signal(14, print) and 0 or 7")) == Score(7.0)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "not a finite number"),
        ("None", "not a finite number"),
        ("'1'", "not a finite number"),
        ("{'pred': 'x'}", "must hold numbers"),
        ("{'accuracy': None, 'format': 0.1}", "no None"),
        ("__import__('time').sleep(600)", "did not return within reward.timeout=2"),
        ("__import__('os')._exit(3)", "with status 3"),
    ],
)
def test_a_failure_is_reported_and_the_next_call_works(scorer_of, expression, reason):
    scorer = scorer_of("def reward(response): return eval(response)", timeout=2)
    assert reason in scorer.score(inputs(expression)).reason
    assert scorer.score(inputs("1")) == Score(1.0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(response): return 1", "has no function 'reward'; did you mean rewards?"),
        ("def reward(completion): return 1", "missing a required argument: 'completion'"),
        ("def reward(:", "SyntaxError"),
        ("import not_installed", "No module named 'not_installed'"),
    ],
)
def test_a_broken_reward_is_refused_at_the_start(scorer_of, source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        scorer_of(source)
