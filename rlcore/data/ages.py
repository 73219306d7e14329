"""The quick start's task: pick one person's age out of three. Guessing among them scores 33%."""

import random
from typing import Any

_NAMES = ("Tom", "Mary", "Bob", "Kate", "John", "Lucy")
_EXAMPLE = (
    {"role": "system", "content": "Reply with only the number."},
    {"role": "user", "content": "Tom is 61. Mary is 43. Bob is 48. How old is Mary?"},
    {"role": "assistant", "content": "43"},
)
SPLITS = {"builtin:ages-train": slice(0, 400), "builtin:ages-heldout": slice(400, 500)}


def rows(split: str) -> list[dict[str, Any]]:
    generator = random.Random(0)
    answers: dict[str, tuple[int, int]] = {}  # the right age and a wrong one, by question, so the splits share none
    while len(answers) < 500:
        people = list(zip(generator.sample(_NAMES, 3), generator.sample(range(2, 100), 3), strict=True))
        asked, answer = people[len(answers) % 3]  # in turn, so that always naming one place scores a third
        _, wrong = people[(len(answers) + 1 + len(answers) // 3 % 2) % 3]
        answers[" ".join(f"{name} is {age}." for name, age in people) + f" How old is {asked}?"] = answer, wrong
    return [
        {"prompt": [*_EXAMPLE, {"role": "user", "content": question}], "rejected": str(wrong)}
        | dict.fromkeys(["answer", "response", "chosen"], str(answer))
        for question, (answer, wrong) in list(answers.items())[SPLITS[split]]
    ]
