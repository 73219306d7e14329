import pytest

from rlcore import rewards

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
        ("It costs $18.00", 18, 1),
        ("#### 18", "$18.00", 1),
        ("#### 3/4", "0.75", 1),
        (r"\boxed{-1,234}", -1234, 1),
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
        ("<think>Lyon?</think>\n\nParis", "Paris", 1),
        ("<think>\\boxed{3}?</think>\n\nIt is 4", 4, 1),
        ("<think>It is 4</think>", 4, 1),
        (r"\boxed{\textbf{B}}", "B", 1),
        ("The answer is B) 12", "B", 1),
        ("The answer is A) B", "B", 0),
        ("It is 18", "18 dollars", 1),
        ("5 June", "5 March", 0),
        ("1e3", 1000, 1),
        ("It is 3", "3 million", 0),
        ("18", "The total is 18.", 1),
        ("19", "The total is 18.", 0),
        ("It is 1200", "She has 3 bags, so 1,200 eggs in all.", 1),
        ("It is \N{MINUS SIGN}3", -3, 1),
        ("It is \N{MINUS SIGN}3", 3, 0),
        ("答案是18。", 18, 1),
        ("2pi", r"2\pi", 1),
        ("2pi", 2, 0),
        (r"\boxed{\pi}", "pi", 1),
        ("<answer>2x+1</answer>", "1+2x", 1),
        ("<answer>2x+1</answer>", 1, 0),
        ("<answer>18 m</answer>", 18, 1),
        ("x = 18", 18, 1),
        ("0.0000001", "0.0000002", 0),
        ("0.0000001", 0, 0),
        ("0.0000002", 2e-7, 1),
        ("0.333333", r"\frac{1}{3}", 1),
        ("0.033333", r"\frac{1}{30}", 1),
    ],
)
def test_math(response, answer, score):
    assert rewards.math(response=response, answer=answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"), [(" 43\n", 43, 1), ("43.", "43", 0), ("", "", 1), ("0", 0, 1)]
)
def test_exact(response, answer, score):
    assert rewards.exact(response=response, answer=answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("1.1", 1, 1),
        ("It is 111", 100, 0),
        ("#### 1,300", SOLUTION, 1),
        ("-95", -100, 1),
        ("95", -100, 0),
        ("0", 0, 1),
        ("0.001", 0, 0),
        ("Paris", "Paris", 1),
        ("none", 3, 0),
    ],
)
def test_partial_accuracy(response, answer, score):
    assert rewards.partial_accuracy(response, answer) == score


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("#### 1\n#### 1234", 1),
        ("#### 1,234", 1),
        ("1234", 0),
        ("####1234", 0),
        ("#### 1234.0", 0),
        ("#### 1234" + " " * 300, 0),
    ],
)
def test_gsm8k_strict(response, score):
    assert rewards.gsm8k_strict(response, SOLUTION) == rewards.gsm8k_strict(response, 1234) == score
    assert rewards.gsm8k_strict(response, 1234.0) == score


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<think>a\nb</think>\n<answer>5</answer>\n", 0.1),
        ("<answer>5</answer>", -0.1),
        ("<answer>5</answer><think>a</think>", -0.1),
        ("<think>a</think> so <answer>5</answer>", -0.1),
        ("<think>a</think><answer>4</answer><answer>5</answer>", -0.1),
    ],
)
def test_format(response, score):
    assert rewards.format(response) == score
    assert (rewards.math(response, 5), rewards.math(response, 5, tags=True)) == (1, 1 + score)


def test_length_penalty():
    assert [rewards.length_penalty([0] * size, limit=6, free=2) for size in (1, 2, 3, 6, 9)] == [0, 0, -0.25, -1, -1]
