import json
import re

import pytest
from rlcore.tasks.order import task_index

from rlcore.config.schema import DataConfig
from rlcore.core.errors import UserError
from rlcore.tasks import ages
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.task_set import TaskReader
from tests.support import tiny

ROW = '{"prompt": "hi", "answer": 1}\n'


@pytest.fixture(scope="module")
def chat(tiny_model):
    return ChatFormat(tiny_model)


@pytest.fixture
def read(chat, tmp_path):
    def tasks(content, chat=chat, need="comparable", **settings):
        (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = TaskReader(chat, need, vocab=101, context=40, max_new_tokens=10)
        return reader.read(DataConfig(str(tmp_path / "rows.jsonl"), **settings), "data")

    return tasks


def test_a_string_and_a_chat_render_alike_with_one_bos(read):
    as_chat = json.dumps({"prompt": [{"role": "user", "content": "hi"}], "answer": 1})
    for task in read(ROW + as_chat, system_prompt="be", reply_prefix="<think>"):
        assert task.prompt == "<s>s:be<|end|>u:hi<|end|>a:<think>"
        assert task.prompt_ids.tolist().count(tiny.BOS) == 1 and task.prompt_ids[-1] == tiny.THINK


def test_a_model_without_a_template(read, tmp_path):
    base = ChatFormat(tiny.save_tokenizer(tmp_path / "base", template=None))
    first, second = read(ROW + ROW.replace("hi", "<s>hi"), chat=base)
    assert base.decode(first.prompt_ids) == base.decode(second.prompt_ids) == "<s>hi"
    assert base.stop_ids == {tiny.EOS}
    with pytest.raises(UserError, match="no chat template"):
        read('{"prompt": [{"role": "user", "content": "hi"}], "answer": 1}', chat=base)


def test_the_templates_turn_end_stops_a_reply(chat):
    assert chat.stop_ids == {tiny.EOS, tiny.TURN_END}


def test_rows_arrive_as_written(read):
    answers = ["0", '""', "1.50", '"007"', '"2024-01-02"', "12345678901234567890123"]
    lines = [f'{{"prompt": "hi", "answer": {answer}}}\n' for answer in answers]
    tasks = read("".join(lines) + '{"prompt": "hi", "answer": 1, "extra": 2}')
    assert [str(task.answer) for task in tasks[:-1]] == [answer.strip('"') for answer in answers]
    assert "extra" not in tasks[0].row


def test_a_file_as_windows_saves_it(read):
    tasks = read((ROW + "\n  \n" + ROW).replace("\n", "\r\n").encode("utf-8-sig"))
    assert [(task.prompt, task.answer) for task in tasks] == [(read(ROW)[0].prompt, 1)] * 2
    assert tasks[1].where.endswith("line 4")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no rows"),
        (ROW + '{"prompt": "hi",', "rows.jsonl, line 2 is not valid JSON"),
        (f"[{ROW.strip()}]", "line 1 is not a JSON object"),
        (ROW.encode("utf-16"), "not UTF-8"),
        ('{"question": "hi", "answer": 1}', "no column 'prompt'; set data.prompt_key to one of: 'question', 'answer'"),
        (ROW + '{"prompt": "hi"}', "line 2 has no column 'answer'"),
        ('{"prompt": "hi", "answer": null}', "the reward needs answer to be text"),
        ('{"prompt": 3, "answer": 1}', "prompt must be text"),
        ('{"prompt": " ", "answer": 1}', "prompt is empty"),
        ('{"prompt": "\\ud800", "answer": 1}', "cannot be rendered"),
        ('{"prompt": [{"role": "assistant", "content": "a"}], "answer": 1}', "ends with the assistant's reply"),
        pytest.param(ROW.replace("hi", "x" * 2**22), "longer than the limit of 4 MiB", id="long"),
    ],
)
def test_bad_rows(read, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content)


def test_a_reward_that_names_no_answer_needs_none(read):
    assert read('{"prompt": "hi"}', need="nothing")[0].answer is None
    with pytest.raises(UserError, match="no column 'soluton'"):
        read(ROW, need="nothing", answer_key="soluton")


def test_prompts_around_the_limits(read):
    assert [len(read(ROW, max_prompt_tokens=limit)[0].prompt_ids) for limit in (8, 9)] == [8, 8]
    with pytest.raises(UserError, match=r"line 1: the prompt has 8 tokens, over data\.max_prompt_tokens=7"):
        read(ROW, max_prompt_tokens=7)
    assert len(read(ROW.replace("hi", "x" * 24))[0].prompt_ids) == 30
    with pytest.raises(UserError, match=r"31 tokens plus rollout\.max_new_tokens=10 exceed the model's context of 40"):
        read(ROW.replace("hi", "x" * 25))


@pytest.mark.parametrize("rows", [3, 30])
def test_each_row_comes_once_per_epoch(rows):
    epochs = [[task_index(epoch * rows + place, rows, seed=1) for place in range(rows)] for epoch in range(6)]
    assert all(sorted(order) == list(range(rows)) for order in epochs)
    assert len({tuple(order) for order in epochs}) > 1


def test_the_ages_task():
    train, heldout = (
        {row["prompt"][-1]["content"]: row["answer"] for row in ages.rows(split)} for split in ages.SPLITS
    )
    assert (len(train), len(heldout), len(train | heldout)) == (400, 100, 500)
    assert all(f"{question.split()[-1][:-1]} is {age}." in question for question, age in (train | heldout).items())
