"""The model sees and learns exactly the chat: every part of a row reaches it, or the row is refused."""

import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import ChatFormat
from rlcore.chat.tool_format import ToolFormat
from rlcore.config.load import load_recipe
from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError
from rlcore.core.token_tree import Turn
from rlcore.core.trajectory import Trajectory
from rlcore.data.examples import ExampleParser
from rlcore.data.row_set import DataBlock, RowSet
from rlcore.data.tasks import TaskParser
from rlcore.formats.tokenizer import correct_tokenizer_class
from rlcore.rewards.function import RequiredInputs
from rlcore.workflows.builtin import workflow_of
from rlcore.workflows.conversation import Conversation
from tests.support import templates, tiny
from tests.support.runs import write_jsonl
from tests.support.templates import TIDE
from tests.support.trees import sequences_of


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, content=None):
    call = {"type": "function", "id": "call_1", "function": {"name": "tide", "arguments": arguments}}
    return said("assistant", content, tool_calls=[call])


Q, A, CORK = said("user", "q"), said("assistant", "a"), {"port": "Cork"}
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Cork"}}</tool_call>'
ROUNDS = [said("system", "be"), Q, calling(CORK), said("tool", "1"), calling(CORK), said("tool", "2"), A]


class Rows:
    def __init__(self, folder):
        self.folder = folder

    def spec(self, rows, text, overrides):
        file = rows if not isinstance(rows, dict) else write_jsonl(self.folder / "rows.jsonl", [rows])
        self.chat = templates.chat_format(self.folder / "model", text)
        (spec,) = training_sets(load_recipe({"model": {"path": "m"}, "data": {"path": str(file)}}, overrides))
        return spec

    def task(self, row, text=templates.PLAIN, *overrides):
        spec = self.spec(row, text, overrides)
        workflow = workflow_of(spec, {})
        parser = TaskParser(spec, self.chat, workflow.tools, workflow.instructions, RequiredInputs(), 999, 9999)
        return RowSet(parser, DataBlock(spec.data, "data")).items[0]

    def learned(self, row, text=templates.PLAIN, *overrides, objective="sft"):
        """The first row's sequences, with what is trained on between ⟦ and ⟧."""
        data = self.spec(row, text, overrides).data
        example = RowSet(ExampleParser(objective, self.chat, 999, 9999, data, "data"), DataBlock(data, "data")).items[0]
        return [self.chat.decode(start) + self._marked(ids, mask) for start, ids, mask in sequences_of(example)]

    def _marked(self, ids, mask):
        cuts = np.flatnonzero(np.diff(mask)) + 1
        parts = zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)
        return "".join(f"⟦{self.chat.decode(ids)}⟧" if mask[0] else self.chat.decode(ids) for ids, mask in parts)


@pytest.fixture
def rows(tmp_path):
    return Rows(tmp_path)


@pytest.mark.parametrize(
    "text", [templates.PLAIN, templates.ADDS_THOUGHTS, templates.template(templates.FUNCTION_CALL)]
)
def test_rounds_of_calls_give_the_text_of_transformers(rows, tmp_path, text):
    (sequence,) = rows.learned({"messages": ROUNDS, "tools": [TIDE]}, text)
    chat = [message | {"content": message["content"] or ""} for message in ROUNDS]
    theirs = templates.save_bytes_tokenizer(tmp_path, text).apply_chat_template(chat, tools=[TIDE], tokenize=False)
    assert re.sub("[⟦⟧]", "", sequence) == theirs
    assert ["Cork" in turn for turn in re.findall("⟦(.*?)⟧", sequence, re.DOTALL)] == [True, True, False]


def test_a_call_is_learned_where_the_template_rewrites_the_prompt(rows):
    call = '⟦[CALLS][{"name": "tide", "arguments": {"port": "Cork"}}]<|end|>⟧'
    assert rows.learned({"messages": ROUNDS[:3]}, templates.STRICT) == [f"u:beq;{call}"]
    (rest,) = rows.learned({"messages": ROUNDS[1:]}, templates.STRICT)
    assert rest.endswith(f"t:1;{call}t:2;⟦a<|end|>⟧")


@pytest.mark.parametrize("text", [templates.PLAIN, tiny.TEMPLATE])
def test_sft_dpo_and_rl_render_one_prompt(rows, text):
    row = {"prompt": [Q], "system": "be", "tools": json.dumps([TIDE]), "response": "a", "chosen": "a", "rejected": "b"}
    prompt = rows.task(row, text).prompt
    assert "be" in prompt
    assert "tide" in prompt
    assert rows.learned(row, text)[0] == rows.learned(row, text, objective="dpo")[0] == f"{prompt}⟦a<|end|>⟧"


@pytest.mark.parametrize(
    "chat",
    [
        [Q, calling(CORK)],
        [Q, calling(json.dumps(CORK), "")],
        [Q, said("assistant", None, function_call={"name": "tide", "arguments": json.dumps(CORK)})],
        [Q, said("assistant", None, tool_calls=json.dumps([{"name": "tide", "arguments": CORK}]))],
        [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": CORK})},
        ],
        json.dumps([Q, calling(CORK)]),
        repr([Q, calling(CORK)]),
    ],
)
def test_forms_of_one_call(rows, chat):
    assert rows.learned({"messages": chat}) == [f"u:q<|end|>a:⟦{CALL}<|end|>⟧"]


def test_parquet_adds_no_nulls(rows, tmp_path):
    other = {"type": "function", "function": {"name": "wind", "parameters": {"properties": {"at": {"default": 1}}}}}
    own = {"messages": [Q, calling(CORK)], "tools": [TIDE]}
    table = pyarrow.Table.from_pylist([own, {"messages": [Q, calling({"at": 3})], "tools": [other]}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    (stored,) = rows.learned(tmp_path / "rows.parquet")
    assert "null" not in stored
    assert stored.endswith(f"⟦{CALL}<|end|>⟧")


@pytest.mark.parametrize(
    "mark", [{"loss_weight": 0}, {"weight": 0}, {"train": False}, {"step_loss_mask": 0}, {"masked": True}]
)
def test_a_marked_turn_is_not_learned(rows, mark):
    assert rows.learned({"messages": [Q, A | mark, Q, A | {"weight": 1}]}) == [
        "u:q<|end|>a:a<|end|>u:q<|end|>a:⟦a<|end|>⟧"
    ]


def test_alpaca(rows):
    row = {"instruction": "Add.", "input": "2 3", "output": "5", "history": [["x", "y"]]}
    prompt = "u:x<|end|>a:y<|end|>u:Add.\n\n2 3<|end|>a:"
    assert (rows.task(row).prompt, rows.task(row).answer) == (prompt, "5")
    assert rows.learned(row) == [f"{prompt}⟦5<|end|>⟧"]
    assert rows.task(row | {"input": "", "history": []}).prompt == "u:Add.<|end|>a:"


def test_a_column_that_is_not_for_the_model(rows, capsys):
    row = {"prompt": "q", "input": "1 2"}
    with pytest.raises(UserError, match=re.escape("add data.ignore_columns=[input]")):
        rows.task(row)
    assert (
        rows.task(row | {"system": 1}, templates.PLAIN, "data.ignore_columns=[input, system]").prompt == "u:q<|end|>a:"
    )
    assert rows.task(row, templates.PLAIN, "reward.name=mine.py:run_program").prompt == "u:q<|end|>a:"
    assert "would not see the column 'input'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reply", "text", "sequence"),
    [
        (said("assistant", "<think>t</think>a"), templates.STRIPS_THOUGHTS, "<think>\n⟦t</think>a"),
        (A | {"reasoning_content": "t"}, templates.STRIPS_THOUGHTS, "<think>\n⟦t\n</think>\n\na"),
        (A, templates.STRIPS_THOUGHTS, "<think>\n⟦\n</think>\n\na"),
        (calling(CORK, "t</think>"), templates.STRIPS_THOUGHTS, f"<think>\n⟦t</think>{CALL}"),
        (A | {"thinking": "t"}, templates.PLAIN, "⟦<think>\nt\n</think>\n\na"),
        (
            said("assistant", "<think>t</think>a"),
            templates.template(content="m.content.split('>')[-1]"),
            "⟦<think>t</think>a",
        ),
    ],
)
def test_a_thought_is_opened_once_kept_and_closed(rows, reply, text, sequence):
    assert rows.learned({"messages": [Q, reply]}, text) == [f"u:q<|end|>a:{sequence}<|end|>⟧"]


@pytest.mark.parametrize(
    ("messages", "text", "cause"),
    [
        ([said("context", "c"), Q, A], templates.PLAIN, "leaves out the text of message 1, whose role is 'context'"),
        ([Q, A, Q, said("critic", "c")], templates.PLAIN, "whose role is 'critic'"),
        ([Q, calling(CORK)], tiny.TEMPLATE, "leaves out tool call 1 of message 2"),
        ([Q, calling(CORK, "Let me look.")], templates.STRICT, "leaves out the text beside the call in message 2"),
        ([Q, calling("Cork")], templates.PLAIN, "the arguments of the call of tide are not a JSON object"),
        ([Q, A | {"weight": 0.5}], templates.PLAIN, "weight=0.5, but a turn is learned whole"),
        ([Q, A | {"weight": 0}], templates.PLAIN, "has no reply of the assistant to learn from"),
        ([Q, said("assistant", "<think>t")], templates.PLAIN, "opens a thought, and has no </think>"),
        ([Q, A | {"thinking": "t"}], templates.template(opening="<think></think>"), "switch thinking off"),
        ([said("user", [{"type": "image", "text": ""}]), A], templates.PLAIN, "the content of a message is"),
        ([Q, A | {"mask": True}], templates.PLAIN, "a reply has a mask"),
        ([Q, A | {"function_calls": "tide()"}], templates.PLAIN, "leaves out a message's function_calls"),
        ([A, Q, A], templates.PLAIN, "begins with the assistant's turn"),
        (
            [Q, said("assistant", 'Split at "</think>".')],
            templates.template(opening="<think>"),
            "would rewrite the reply",
        ),
        (ROUNDS, templates.STRICT, "the text of message 1, whose role is 'system'"),
        (json.dumps([Q, A])[:-3], templates.PLAIN, "looks like a chat, but is not JSON"),
    ],
)
def test_what_would_vanish_is_refused(rows, messages, text, cause):
    with pytest.raises(UserError, match="line 1.*" + re.escape(cause)):
        rows.learned({"messages": messages}, text)


@pytest.mark.parametrize(
    ("row", "objective", "cause"),
    [
        ({"messages": [said("system", "be"), Q, A], "prompt": "q", "completion": "a"}, "sft", "column 'messages'"),
        ({"instruction": "do", "prompt": "q", "response": "a"}, "sft", "column 'instruction'"),
        ({"prompt": [said("system", "be"), Q], "history": [["x", "y"]], "response": "a"}, "sft", "column 'history'"),
        ({"prompt": "q", "completion": "a", "label": False}, "sft", "marks a bad reply"),
        ({"prompt": "passage", "chosen": [Q, A], "rejected": [Q, A | {"content": "b"}]}, "dpo", "lacks the text of"),
    ],
)
def test_a_column_that_would_vanish_is_refused(rows, row, objective, cause):
    with pytest.raises(UserError, match="line 1.*" + cause):
        rows.learned(row, objective=objective)


def test_other_spellings_of_a_chat(rows, tmp_path):
    (tmp_path / "pandas.csv").write_text(f'messages\n"{[Q, A]}"\n')
    named = {"messages": json.dumps([{"name": "n"} | Q, A])}
    for row in [tmp_path / "pandas.csv", named, {"conversations": [Q], "response": "a"}]:
        assert rows.learned(row) == ["u:q<|end|>a:⟦a<|end|>⟧"]


def test_a_prompt_with_a_skipped_role_is_refused(rows):
    with pytest.raises(UserError, match="whose role is 'context'"):
        rows.task({"prompt": [said("context", "c"), Q]})


def written(conversation, chat, text):
    conversation.open_reply()
    ids = chat.encode_part(text)
    drawn = Trajectory.given(ids, np.ones(len(ids), bool))
    return conversation.add_turn(Turn(0, len(conversation.ids), drawn, text.removesuffix("<|end|>")))


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (templates.JSON_CALL, '<tool_call>\n{"name": "tide", "arguments": {"port": "7", "days": 2}}\n</tool_call>'),
        (
            templates.FUNCTION_CALL,
            "<function=tide>\n<parameter=port>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
        ),
        (
            templates.KEY_VALUE_CALL,
            "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>7</arg_value>\n<arg_key>days</arg_key>\n"
            "<arg_value>2</arg_value>\n</tool_call>",
        ),
        (templates.HARMONY_CALL, '<|channel|>commentary to=functions.tide json<|message|>{"port": "7", "days": 2}'),
    ],
)
def test_calls_are_read_in_the_templates_form(tmp_path, call, reply):
    form = ToolFormat.of(templates.chat_format(tmp_path, templates.template(call)))
    assert form.calls_in(reply, [TIDE]) == [ToolCall("tide", {"port": "7", "days": 2})]
    assert form.calls_in(reply[: reply.index("days")], [TIDE]) == form.calls_in(f"<think>{reply}", [TIDE]) == []


def test_a_second_round_of_tools_under_a_strict_template(rows):
    task = rows.task({"prompt": "q", "tools": [TIDE]}, templates.STRICT)
    chat, call = rows.chat, '[CALLS][{"name": "tide", "arguments": {"port": "Cork"}}]<|end|>'
    conversation, form = Conversation(task, chat, chat.stop_ids, ""), ToolFormat.of(chat)
    for result in "12":
        (parsed,) = form.calls_in(written(conversation, chat, call), [TIDE])
        conversation.add_result(form.result_message(parsed, result))
    written(conversation, chat, "a<|end|>")
    assert chat.decode(conversation.ids) == f"{task.prompt}{call}t:1;{call}t:2;a<|end|>"


def test_text_after_the_end_of_a_turn_begins_the_next_and_opens_no_second_thought(rows):
    task = rows.task({"prompt": "q"}, templates.STRIPS_THOUGHTS, "data.reply_prefix=<think>")
    conversation = Conversation(task, rows.chat, rows.chat.stop_ids, "<think>")
    written(conversation, rows.chat, "t</think>a<|end|>")
    conversation.add_text("<think>Wait")
    assert rows.chat.decode(conversation.ids) == "u:q<|end|>a:<think>\nt</think>a<|end|>a:<think>\nWait"


def test_messages_from_before_the_first_turn_extend_the_prompt(rows):
    task = rows.task({"prompt": "q"}, templates.STRICT.replace("!= (loop.index is odd)", "== 7"))
    conversation = Conversation(task, rows.chat, rows.chat.stop_ids, "")
    conversation.add_message(said("user", "hint"))
    written(conversation, rows.chat, "a<|end|>")
    assert rows.chat.decode(conversation.ids) == "u:q;u:hint;a<|end|>"
    assert rows.chat.decode(conversation.opening.prompt_ids) == task.prompt


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path):
    templates.save_bytes_tokenizer(tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True})
    )
    chat = ChatFormat(tmp_path)
    assert chat.decode(chat.encode(["two plus 3"])[0]) == "two plus 3"
    correct_tokenizer_class(tmp_path)
    assert json.loads(file.read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
