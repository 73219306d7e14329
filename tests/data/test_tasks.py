"""From rows to the prompts that the model gets."""

import json
import re

import pytest

from rlcore.chat.format import ChatFormat
from rlcore.config.load import load_recipe
from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError
from rlcore.data import row_set
from rlcore.data.row_set import DataBlock, RowSet
from rlcore.data.tasks import TaskParser
from rlcore.rewards.function import RequiredInputs
from rlcore.workflows.builtin import workflow_of
from tests.support import tiny
from tests.support.runs import write_jsonl

ROW = {"prompt": "hi", "answer": 1}
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def chat(tiny_model):
    return ChatFormat(tiny_model)


@pytest.fixture
def read(chat, tmp_path):
    def tasks(rows, *overrides, chat=chat, need="comparable", columns=(), context=40):
        file = write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = load_recipe("quickstart", [f"data.path={file}", "rollout.max_new_tokens=10", *overrides])
        (spec,) = training_sets(recipe)
        chat = chat.for_set(spec.data, "data")
        workflow = workflow_of(spec, {})
        parser = TaskParser(
            spec, chat, workflow.tools, workflow.instructions, RequiredInputs(need, columns), 101, context
        )
        return RowSet(parser, DataBlock(spec.data, "data", recipe.data.curriculum))

    return tasks


def test_every_form_of_a_prompt_renders_alike_with_one_bos(read):
    parts = [{"role": "user", "content": [{"type": "text", "text": "h"}, {"text": "i"}], "tool_calls": None}]
    rows = [ROW | {"prompt": prompt} for prompt in ("hi", CHAT, parts, [{"from": "human", "value": "hi"}])]
    for task in read(rows, "data.system_prompt=be", "data.prompt_suffix=?", "data.reply_prefix=<think>").items:
        assert task.prompt == "<s>s:be<|end|>u:hi?<|end|>a:<think>"
        assert task.prompt_ids.tolist().count(tiny.BOS) == 1 and task.prompt_ids[-1] == tiny.THINK


def test_a_model_without_a_template(read, tmp_path):
    base = ChatFormat(tiny.save_tokenizer(tmp_path / "base", template=None))
    first, second = read([ROW, ROW | {"prompt": "<s>hi"}], chat=base).items
    (raw,) = read([ROW], "data.use_chat_template=false").items
    assert {base.decode(task.prompt_ids) for task in (first, second, raw)} == {"<s>hi"}
    assert base.stop_ids == {tiny.EOS}
    with pytest.raises(UserError, match="no chat template"):
        read([ROW | {"prompt": CHAT}], chat=base)


def test_the_templates_turn_end_stops_a_reply(chat):
    assert chat.stop_ids == {tiny.EOS, tiny.TURN_END}


def test_template_arguments_and_a_thought_that_the_template_opens(read, tiny_model):
    chat = ChatFormat(tiny_model, template=tiny.TEMPLATE.replace("%}a:{%", "%}a:{{ '<think>' if thinks }}{%"))
    rows = [ROW, ROW | {"chat_template_kwargs": {"thinks": False}}]
    thinking, plain = read(rows, "data.chat_template_args.thinks=true", chat=chat).items
    assert (thinking.prompt, thinking.reply_prefix) == (plain.prompt + "<think>", "<think>") and not plain.reply_prefix
    with pytest.raises(UserError, match=r"chat_template_args\.thinking has no effect"):
        read(rows, "data.chat_template_args.thinking=true", chat=chat)


def test_the_math_workflow_adds_to_the_system_message(read):
    (task,) = read([ROW], "workflow.name=math", "data.system_prompt=be", context=200).items
    assert re.fullmatch(r"<s>s:be\n\nFirst reason .*</answer>\.<\|end\|>u:hi<\|end\|>a:", task.prompt)


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"prompt": CHAT, "data_source": "s", "reward_model": {"style": "rule", "ground_truth": "7"}}, ""),
        ({"prompt": CHAT, "data_source": "s", "solution": "7"}, ""),
        (
            {"a": {"b": ["no", "hi"]}, "c.d": "7", "e": "s"},
            "data.prompt_key=a.b.-1 data.answer_key=c.d data.source_key=e",
        ),
    ],
)
def test_other_trainers_columns_and_nested_ones(read, row, overrides):
    (task,) = read([row], *overrides.split()).items
    assert (task.messages, task.answer, task.source, task.row) == (CHAT, "7", "s", row)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "hi", "a": {"b": 1}}], "no column 'prompt'; set data.prompt_key to one of: 'question', 'a.b'"),
        ([{"Prompt": "hi", "answer": 1}], "no column 'prompt', but has 'Prompt'"),
        ([{"prompt": "hi", "Answer": 1, "solution": 2}], "no column 'answer', but has 'Answer'"),
        ([ROW, {"prompt": "hi", "solution": 1}], "line 2 has no column 'answer'"),
        *(([ROW, ROW | {"answer": blank}], "line 2: answer is empty") for blank in (None, " ", [], float("nan"))),
        ([ROW | {"answer": {"a": 1}}], "the reward needs answer to be text"),
        ([ROW | {"prompt": 3}], "prompt must be text"),
        *(([ROW | {"prompt": blank}], "line 1: prompt is empty") for blank in (" ", None, [])),
        ([ROW | {"prompt": "\ud800"}], "cannot be rendered"),
        ([ROW | {"prompt": [{"role": "assistant", "content": "a"}]}], "ends with the assistant's reply"),
        ([ROW | {"tools": "a hammer"}], "must be a list of JSON schemas"),
    ],
)
def test_bad_rows(read, rows, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(rows)


def test_an_agents_rows_need_no_prompt(read, tmp_path):
    (tmp_path / "mine.py").write_text("def flow(episode): pass")
    rows, mine = [{"repository": name, "input": "x"} for name in "aba"], f"workflow.name={tmp_path}/mine.py:flow"
    found = read(rows, mine, "data.prompt_key=null", "data.system_prompt=be", "data.deduplicate=true", need="nothing")
    assert [task.row for task in found.items] == rows[:2] and len(set(found.questions)) == 2
    assert found.items[0].messages == [{"role": "system", "content": "be"}]
    assert len(read(rows, "workflow.name=command", "workflow.args.run=python", need="nothing")) == 3
    with pytest.raises(UserError, match=r"no column 'prompt'.* or set it to null, if the workflow writes the prompts"):
        read(rows, mine)
    with pytest.raises(UserError, match=r"no column 'answer'.* or set reward\.name=null"):
        read(rows, mine, "data.prompt_key=null")
    with pytest.raises(UserError, match=r"data\.prompt_key=null is only for the workflow `command` or one of your own"):
        read(rows, "data.prompt_key=null")


def test_a_program_takes_columns_that_the_model_could_not(read):
    rows = [{"prompt": "a", "tools": ["search"], "image": "x"}, {"instruction": {"a": 1}}, {"prompt": None}]
    rows.append({"messages": [{"role": "assistant", "content": "b"}]})
    found = read(rows, "workflow.name=command", "workflow.args.run=python", need="nothing")
    assert [task.row for task in found.items] == rows and found.items[0].messages == [{"role": "user", "content": "a"}]


def test_what_a_reward_needs_of_a_row(read):
    assert read([{"prompt": "hi"}], need="nothing").items[0].answer is None
    answers = [0, "", None, {"a": [1]}]
    assert [
        task.answer for task in read([ROW | {"answer": each} for each in answers], need="anything").items
    ] == answers
    with pytest.raises(UserError, match="no column 'soluton'"):
        read([ROW], "data.answer_key=soluton", need="nothing")
    with pytest.raises(UserError, match="the reward needs the column 'level', and no row has it"):
        read([ROW], columns=("level",))


def test_prompts_around_the_limits(read):
    assert [read([ROW], f"data.max_prompt_tokens={limit}").longest for limit in (8, 9)] == [8, 8]
    with pytest.raises(UserError, match=r"line 1: the prompt has 8 tokens, over data\.max_prompt_tokens=7"):
        read([ROW], "data.max_prompt_tokens=7")
    rows = [ROW | {"prompt": "x" * length} for length in (24, 25, 2)]
    with pytest.raises(UserError, match=r"31 tokens plus rollout\.max_new_tokens=10 exceed the model's context of 40"):
        read(rows)
    kept = read(rows, "data.drop_overlong=true")
    assert ([len(task.prompt_ids) for task in kept.items], kept.overlong.count) == ([30, 8], 1)
    with pytest.raises(UserError, match="leaves no row"):
        read(rows[1:2], "data.drop_overlong=true")


def test_a_large_row_from_any_source_is_refused(read, tmp_path):
    (tmp_path / "mine.py").write_text("def load(): return [{'prompt': 'x' * 2**23}]")
    with pytest.raises(UserError, match="row 1 is larger than the limit of 4 MiB"):
        read([], f"data.loader={tmp_path}/mine.py:load")


def test_duplicates_have_the_same_prompt_and_answer(read):
    rows = [ROW, ROW | {"answer": 2}, ROW | {"index": 3}]
    kept = read(rows, "data.deduplicate=true")
    assert (len(read(rows)), [task.answer for task in kept.items], kept.dropped_duplicates) == (3, [1, 2], 1)


def test_difficulties(read):
    by_number = read([ROW | {"difficulty": each} for each in ("10", 2)], "data.curriculum.name=difficulty")
    named = [ROW | {"level": each} for each in ("hard", "easy")], "data.curriculum={name: difficulty, key: level}"
    assert [*by_number.difficulties, *read(*named, "data.curriculum.levels=[easy, hard]").difficulties] == [10, 2, 1, 0]
    with pytest.raises(UserError, match="line 1: the level 'hard' is not a number"):
        read(*named)


def test_rows_beyond_memory_come_back_from_the_disk(read, monkeypatch):
    monkeypatch.setattr(row_set, "MAX_BYTES_IN_MEMORY", 1000)
    rows = [ROW | {"answer": number} for number in range(600)]
    items = read(rows).items
    assert items._file._rolled and json.dumps([task.row for task in items]) == json.dumps(rows)
