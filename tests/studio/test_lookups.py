"""The builder finds what a recipe names outside itself, without the user's code, the network or a tokenizer."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from rlcore.config.keys import walk
from rlcore.config.load import load_recipe
from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError
from rlcore.data.examples import ExampleParser
from rlcore.data.row_set import DataBlock, RowSet
from rlcore.data.tasks import TaskParser
from rlcore.rewards.function import RequiredInputs
from rlcore.studio.lookups import look_up
from tests.support import templates
from tests.support.runs import write_jsonl

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CODE = "open('imported', 'w')\nfrom os import getcwd\nasync def score(response): ...\n"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": "1", "response": "a"}])
    files = {"m/config.json": "{}", "mine.py": CODE, "pkg/__init__.py": CODE, "pkg/inner.py": CODE, "bad.py": "def"}
    for name, text in (files | {"star.py": "from os import *"}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    os.mkfifo("pipe.jsonl")
    with closing(sqlite3.connect("rows.db")) as database:
        database.executescript("create table rows (prompt); insert into rows values ('q')")
    before = set(tmp_path.rglob("*"))
    yield
    assert {file for file in set(tmp_path.rglob("*")) - before if "model" not in file.parts} == set()
    assert "pkg" not in sys.modules


def recipe_with(*overrides):
    return load_recipe({"model": {"path": "m"}, "data": {"path": "rows.jsonl"}}, overrides)


def test_every_key_that_names_a_file_is_looked_up():
    recipe = recipe_with("sft.steps=1", "eval.sets.a.path=rows.jsonl", "eval.sets.a.reward.parts.format.weight=1")
    assert look_up(recipe) == ({}, {})
    for key, _, entry, _ in walk(recipe):
        if entry.declared.names not in (None, "store"):
            name = "gone.py:f" if entry.declared.names == "code" else "./gone"
            value = {"log.custom": [name], "model.families": {"x": name}}.get(key, name)
            errors, _ = look_up(recipe.with_values({key: value}))
            assert list(errors) == [key] and "gone" in errors[key]


@pytest.mark.parametrize(
    ("overrides", "key", "message"),
    [
        ("model.path=pkg", "model.path", "config.json"),
        ("model.path=no/such/folder", "model.path", "neither a folder nor a name on Hugging Face"),
        ("data.path=*.csv", "data.path", "matches no file"),
        ("data.path=pipe.jsonl", "data.path", "not an ordinary file"),
        ("data.path=mine.py", "data.path", "not valid JSON"),
        ("data.path=builtin:age", "data.path", "did you mean"),
        ("data.path=sqlite:///gone.db", "data.path", "no file"),
        ("data.path=sqlite:///rows.db data.table=rows", "data.answer_key", "no column 'answer'"),
        ("data.source_key=origin", "data.source_key", "no column 'origin'"),
        ("sft.steps=1 sft.response_key=reply", "sft.response_key", "no column 'reply'"),
        ("reward.name=mine.py:scor", "reward.name", "did you mean score?"),
        ("reward.name=pkg.inner:other", "reward.name", "has no function 'other'"),
        ("reward.name=no_such_package.inner:f", "reward.name", "no module no_such_package"),
        ("reward.name=bad.py:f", "reward.name", "line 1, is not valid Python"),
        ("log.custom=[mine.py]", "log.custom", "must be file.py:function"),
        ("workflow.name=command", "workflow.args", "'run'"),
        ("workflow.name=command workflow.args.run=./gone", "workflow.args", "no program"),
    ],
)
def test_a_mistake_is_found_at_its_key(overrides, key, message):
    errors, _ = look_up(recipe_with(*overrides.split()))
    assert list(errors) == [key] and message in errors[key]


@pytest.mark.parametrize(
    "overrides",
    [
        "model.path=models/mine",
        "data.path=openai/gsm8k",
        "data.path=postgresql://127.0.0.1/rows",
        "data.loader=mine.py:score data.path=anything",
        "reward.name=star.py:f",
        "run.mode=train buffer.store=later.jsonl",
    ],
)
def test_what_cannot_be_known_here_is_a_doubt(overrides):
    errors, doubts = look_up(recipe_with(*overrides.split()))
    assert not errors and list(doubts) == [overrides.split()[-1].partition("=")[0]]


@pytest.mark.parametrize("name", ["mine.py:score", "mine.py:getcwd", "mine:score", "pkg:score", "pkg.inner:score"])
def test_a_function_is_found_without_importing_it(name):
    assert look_up(recipe_with(f"reward.name={name}", "model.path=Qwen/Qwen3-8B")) == ({}, {})


def test_a_changed_file_is_read_again():
    assert look_up(recipe_with()) == ({}, {})
    write_jsonl(Path("rows.jsonl"), [{"question": "q"}])
    assert set(look_up(recipe_with())[0]) == {"data.prompt_key", "data.answer_key"}


def test_the_columns_are_judged_as_a_run_judges_them():
    chat = templates.chat_format(Path("model"), templates.PLAIN)
    rows = [
        *({"prompt": "q"}, {"prompt": "q", "solution": "1"}, {"prompt": [Q], "reward_model": {"ground_truth": "1"}}),
        *({"question": "q", "answer": "1"}, {"instruction": "q", "output": "a"}, {"messages": [Q, A]}),
        *({"prompt": [Q, A]}, {"prompt": "q", "completion": "a"}, {"response": [Q, A]}, {"response": "a"}),
        *({"prompt": "q", "chosen": "a", "rejected": "b"}, {"chosen": "a", "rejected": "b"}),
        {"chosen": [Q, A], "rejected": [Q, A | {"content": "b"}]},
    ]
    for algorithm in ("grpo", "sft", "dpo"):
        recipe = recipe_with(f"algorithm.name={algorithm}")
        (spec,) = training_sets(recipe)
        for row in rows:
            write_jsonl(Path("rows.jsonl"), [row])
            if algorithm == "grpo":
                parser = TaskParser(spec, chat, [], "", RequiredInputs("comparable"), 999, 9999)
            else:
                parser = ExampleParser(algorithm, chat, 999, 9999, spec.data, "data")
            try:
                is_refused = not RowSet(parser, DataBlock(spec.data, "data")).items
            except UserError:
                is_refused = True
            assert bool(look_up(recipe)[0]) == is_refused, (algorithm, row)
