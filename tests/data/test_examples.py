import re

import pytest

from rlcore.chat.format import ChatFormat
from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.data.examples import ExampleParser
from rlcore.data.row_set import DataBlock, RowSet
from tests.support import tiny
from tests.support.runs import write_jsonl
from tests.support.trees import sequences_of


def chat_of(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


FEW_SHOT = chat_of("u:a", "a:b", "u:c")


@pytest.fixture
def read(tmp_path):
    """The sequences of one row as text, with the scored tokens in brackets."""

    def sequences(row, objective="sft", template=tiny.TEMPLATE, **settings):
        chat = ChatFormat(tiny.save_tokenizer(tmp_path / "model", template))
        config = DataConfig(path=str(write_jsonl(tmp_path / "rows.jsonl", [row])), **settings)
        (example,) = RowSet(ExampleParser(objective, chat, 101, 60, config, "data"), DataBlock(config, "data")).items
        texts = []
        for start, ids, mask in sequences_of(example):
            tokens = zip(ids, mask, strict=True)
            reply = "".join(f"[{tiny.TOKENS[id]}]" if scored else tiny.TOKENS[id] for id, scored in tokens)
            texts.append(chat.decode(start) + reply.replace("][", ""))
        return texts

    return sequences


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": "hi", "response": "42"}, {}),
        ({"prompt": "hi", "response": 42}, {}),
        ({"prompt": chat_of("u:hi"), "completion": chat_of("a:42")}, {}),
        ({"prompt": "hi", "reply": {"text": "42"}}, {"response_key": "reply.text"}),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "42"}]}, {}),
        ({"messages": chat_of("u:hi", "a:42")}, {}),
        ({"prompt": "hi", "messages": chat_of("u:hi", "a:42", "u:thanks")}, {}),
        ({"chat": chat_of("u:hi", "a:42")}, {"prompt_key": "chat"}),
        ({"chat": chat_of("u:hi", "a:42"), "messages": chat_of("u:no", "a:no")}, {"prompt_key": "chat"}),
        ({"prompt": "hi", "chosen": chat_of("u:hi", "a:42")}, {"response_key": "chosen"}),
        ({"prompt": "hi", "response": "42<|end|>\n"}, {}),
    ],
)
def test_forms_of_one_demonstration(read, row, settings):
    assert read(row, system_prompt="be", **settings) == ["<s>s:be<|end|>u:hi<|end|>a:[42<|end|>]"]


def test_every_assistant_turn_of_a_chat_is_scored_but_none_of_a_prompt(read):
    turns = chat_of("u:a", "a:b", "t:c", "a:d")
    assert read({"messages": turns}) == ["<s>u:a<|end|>a:[b<|end|>]t:c<|end|>a:[d<|end|>]"]
    assert read({"prompt": turns[:3], "response": "d"}) == ["<s>u:a<|end|>a:b<|end|>t:c<|end|>a:[d<|end|>]"]


def test_what_a_template_writes_after_the_turn_is_not_scored(read):
    template = tiny.TEMPLATE.replace("<|end|>", "<|end|>{{ '\n' }}")
    expected = "<s>u:a<|end|>\na:[b<|end|>]\nu:c<|end|>\na:[d<|end|>]"
    assert read({"messages": chat_of("u:a", "a:b", "u:c", "a:d")}, template=template) == [expected]


def test_a_template_that_always_opens_another_turn(read):
    template = tiny.TEMPLATE.replace("if add_generation_prompt", "if true")
    assert read({"prompt": "q", "response": "b</s>c"}, template=template) == ["<s>u:q<|end|>a:[b</s>c<|end|>]"]


def test_a_tree_keeps_the_fingerprint_of_its_sequences_and_the_length_of_the_longest(tmp_path):
    """Checkpoints of earlier releases hold the fingerprint."""
    template = tiny.TEMPLATE.replace("content", "content if loop.last else message.content.split(',')[-1]")
    chat = ChatFormat(tiny.save_tokenizer(tmp_path, template))
    row = {"messages": chat_of("u:a", "a:b", "u:c", "a:hm,d", "u:e", "a:f")}
    (entry,) = ExampleParser("sft", chat, 101, 60, DataConfig(), "data").parse([("row 1", row)])
    start = "<s>u:a<|end|>a:b<|end|>u:c<|end|>a:"
    texts = [f"{start}hm,d<|end|>", f"{start}d<|end|>u:e<|end|>a:f<|end|>"]
    sequences = entry.item.samples[0].trajectory.paths(entry.item.prompt_ids)
    assert list(map(chat.decode, sequences)) == texts and len(entry.item.samples) == 1
    assert (entry.content, entry.length) == (b"".join(ids.tobytes() for ids in sequences), len(sequences[1]))


def test_a_template_that_strips_earlier_thinking(read):
    template = tiny.TEMPLATE.replace("content", "content if loop.last else message.content.split(',')[-1]")
    assert read({"messages": chat_of("u:a", "a:hm,b", "u:c", "a:so,d")}, template=template) == [
        "<s>u:a<|end|>a:[hm,b<|end|>]",
        "<s>u:a<|end|>a:b<|end|>u:c<|end|>a:[so,d<|end|>]",
    ]


@pytest.mark.parametrize("response", ["b</think>c", "<think>b</think>c"])
def test_a_prefilled_tag_is_neither_repeated_nor_scored(read, response):
    row, expected = {"prompt": "a", "response": response}, ["<s>u:a<|end|>a:<think>[b</think>c<|end|>]"]
    assert read(row, template=tiny.TEMPLATE.replace("%}a:{%", "%}a:<think>{%")) == expected
    assert read(row, reply_prefix="<think>") == expected


def test_without_a_template_the_reply_ends_with_eos(read):
    assert read({"prompt": "1+1=", "response": "2"}, template=None) == ["<s>1+1=[2</s>]"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "y", "rejected": ""},
        {"prompt": chat_of("u:q"), "chosen": chat_of("a:y"), "rejected": chat_of("a:")},
        {"chosen": chat_of("u:q", "a:y"), "rejected": chat_of("u:q", "a:")},
        {"prompt": "q", "chosen": chat_of("u:q", "a:y"), "rejected": chat_of("u:q", "a:")},
    ],
)
def test_forms_of_one_pair(read, row):
    assert read(row, "dpo") == ["<s>u:q<|end|>a:[y<|end|>]", "<s>u:q<|end|>a:[<|end|>]"]


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", {"prompt": "q", "answer": "a"}, "line 1 has no column 'response'; set data.response_key to one of"),
        ("sft", {"prompt": "q", "response": " "}, "line 1 has no reply of the assistant"),
        ("sft", {"messages": chat_of("u:q")}, "line 1 has no reply of the assistant"),
        ("sft", {"messages": chat_of("a:q")}, "begins with the assistant's turn"),
        ("sft", {"prompt": "q", "response": None}, "response is empty"),
        ("sft", {"prompt": "q", "response": "\ud800"}, "cannot be rendered"),
        ("sft", {"prompt": "q", "response": "x" * 53}, "has 61 tokens, over the model's context of 60"),
        ("sft", {"prompt": FEW_SHOT, "reply": "d"}, "set data.response_key to one of"),
        ("sft", {"prompt": FEW_SHOT, "response": None}, "response is empty"),
        ("sft", {"turns": FEW_SHOT, "completion": "d"}, "set data.prompt_key to one of"),
        ("sft", {"prompt": chat_of("s:be"), "response": chat_of("u:q", "a:y")}, "does not begin with the messages in"),
        ("dpo", {"prompt": FEW_SHOT, "chosen": chat_of("u:c", "a:y"), "rejected": chat_of("u:c", "a:n")}, "not begin"),
        ("dpo", {"chosen": "Human: q Assistant: y", "rejected": "Human: q Assistant: n"}, "line 1 has no prompt"),
        ("dpo", {"prompt": "q", "answer": "a"}, "dpo needs a chosen and a rejected reply"),
        ("dpo", {"prompt": "q", "chosen": "a", "rejected": "a"}, "chosen equals rejected in every row"),
        ("dpo", {"prompt": "q", "chosen": "a", "rejected": []}, "must be replies, or chats that differ only"),
        ("dpo", {"chosen": chat_of("u:q", "a:y"), "rejected": chat_of("u:r", "a:n")}, "differ only in the last"),
        ("dpo", {"chosen": chat_of("u:q", "u:y"), "rejected": chat_of("u:q", "a:n")}, "must each be one reply"),
    ],
)
def test_bad_row(read, objective, row, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(row, objective)
