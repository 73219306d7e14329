"""An agent's calls: the context is the template's, and the model's own ids stand in for what it wrote."""

import asyncio
import json
import random
from concurrent.futures import Future

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import ChatFormat
from rlcore.chat.tool_format import calling
from rlcore.rollout.task_set import reward_inputs
from rlcore.workflows.calls import BadChat, ChatCall
from rlcore.workflows.state import ContextFull
from tests.support import templates
from tests.support.scripted import Scripted, message_of, said
from tests.support.templates import TIDE

Q, NEXT, END = said("user", "q"), said("user", "n"), "<|end|>"
CALL = '<tool_call>{"name":"tide", "arguments": {"port": "Cork",  "days": 2.0}}</tool_call>'
CORK = ToolCall("tide", {"port": "Cork", "days": 2})


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """Its tokenizer has "ab", ">a" and "b;" besides the bytes, so a text has several spellings. <|eos|> stops too."""
    merges = [("a", "b"), (">", "a"), ("b", ";")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([END])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|eos|>").save_pretrained(
        folder := tmp_path_factory.mktemp("tokenizer")
    )
    return lambda template=templates.PLAIN, **options: Scripted(ChatFormat(folder, template=template), **options)


def spelled(model, *parts):
    """Ids that the tokenizer would not choose: each part is a token, or else is encoded by itself."""
    known = model.chat.vocabulary
    return [each for part in parts for each in ([known[part]] if part in known else model.chat.encode_part(part))]


def holds(context, ids):
    return f",{','.join(map(str, ids))}," in f",{','.join(map(str, context))},"


@pytest.mark.parametrize("template", [templates.PLAIN, templates.NO_TOOLS, templates.TWO_ROLES])
@pytest.mark.parametrize("prefix", ["", "<think>"])
def test_an_agent_that_only_appends_has_one_branch_whatever_the_model_writes(model_with, template, prefix):
    model, generator, messages = model_with(template, reply_prefix=prefix), random.Random(0), [said("system", "be"), Q]
    words = ["a", "b", "ab", " ", "\n", "<think>", "</think>", CALL, "<tool_call>{", "\xc3", "\xff", "é"]
    for _ in range(60):
        ending = generator.choice([[END], ["<|eos|>"], ["a"], [" "]])
        reply = spelled(model, *generator.choices(words, k=generator.randint(0, 6)), *ending)
        answer = model.ask(messages, reply, tools=[TIDE])
        results = [said("tool", "1", tool_call_id=call.id) for call in answer.tool_calls]
        messages += [message_of(answer), *(results or [said("user", str(len(messages)))])]
        assert model.branches == 1, model.context[-300:]
    assert "rlcore" not in model.context


def respelled(arguments=None, call_id="other", **fields):
    function = {"name": "tide", "arguments": arguments or CORK.arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "id": call_id, "function": function}], **fields}


@pytest.mark.parametrize(
    "message",
    [
        respelled('{"days":2,"port":"\\u0043ork"}', content=None, reasoning_content="ab"),
        respelled(call_id=None, content="", reasoning=" ab\n"),
        respelled(thinking="ab"),
        respelled(content="<think>ab</think>"),
        said("assistant", CALL, reasoning_content="ab"),
        said("assistant", f"<think> ab</think> {CALL}"),
    ],
)
def test_a_reply_is_recognised_in_another_spelling(model_with, message):
    model = model_with(templates.KEEPS_LAST_THOUGHTS)
    answer = model.ask([Q], spelled(model, "<think> ", "a", "b", f"</think> {CALL}\n", END), tools=[TIDE])
    assert (answer.reasoning, answer.content, answer.tool_calls) == ("ab", "", [CORK])
    model.ask([Q, message, said("tool", "1")], END, tools=[TIDE])
    assert model.context.endswith(f"a:<think> ab</think> {CALL}\n{END}t:1{END}a:") and model.branches == 1


def test_an_edited_message_is_text_and_an_edited_thought_leaves_the_answer_its_ids(model_with):
    model = model_with(templates.KEEPS_LAST_THOUGHTS)
    model.ask([Q], spelled(model, "<think>t</think>", *"ab", END))
    model.ask([Q, said("assistant", "ab!"), NEXT], END)
    assert np.array_equal(model.contexts[-1], model.chat.encode([f"u:q{END}a:ab!{END}u:n{END}a:"])[0])
    model.ask([Q, said("assistant", "ab", reasoning_content="other"), said("tool", "1")], END)
    assert model.context == f"u:q{END}a:<think>\nother\n</think>\n\nab{END}t:1{END}a:"
    assert holds(model.contexts[-1], spelled(model, *"ab"))


@pytest.mark.parametrize(
    ("template", "start", "reasoning"),
    [
        (templates.KEEPS_LAST_THOUGHTS, "<think>t</think>\n\n", {"reasoning_content": "t"}),
        (templates.STRIPS_THOUGHTS, "t</think>\n\n", {"reasoning_content": "t"}),
        (templates.SKIPS_THOUGHTS, "", {}),
        (templates.PLAIN, "<think>t</think>", {}),
    ],
    ids=["stripped", "opened and stripped", "empty in the prompt", "dropped by the client"],
)
def test_the_answer_keeps_its_ids_where_the_thought_goes(model_with, template, start, reasoning):
    model, own = model_with(template), ("a", "b", "\xff", END)
    answer = model.ask([Q], spelled(model, start, *own))
    model.ask([Q, said("assistant", answer.content, **reasoning), NEXT], END)
    assert model.context == model.chat.render([Q, said("assistant", answer.content), NEXT])
    assert holds(model.contexts[-1], spelled(model, ":", *own)) and model.branches == 2


def test_only_a_token_that_lies_across_a_cut_is_encoded_anew(model_with):
    model = model_with(templates.STRIPS_THOUGHTS)
    answer = model.ask([Q], spelled(model, "t</think", ">a", "a", "b", "b;"), stop=[";"])
    assert (answer.content, answer.stop_string) == ("aabb", ";")
    model.ask([Q, message_of(answer), NEXT], END)
    assert holds(model.contexts[-1], spelled(model, ":", "a", "a", "b", "b", END))


def test_a_stop_string_is_in_the_context_only_if_the_agent_sends_it_back(model_with):
    model = model_with(stop_strings=("!",))
    answer = model.ask([Q], spelled(model, *"ab", "STOP"), stop=["STOP"], max_new_tokens=9)
    assert (model.sampling.stop_strings, model.sampling.max_new_tokens) == (("!", "STOP"), 9)
    assert (answer.content, answer.stop_string, answer.reply_tokens) == ("ab", "STOP", 6)
    answer = model.ask([Q, said("assistant", "abSTOP"), NEXT], spelled(model, *"aab!"))
    assert (answer.content, answer.stop_string, model.branches) == ("aab!", None, 1)
    model.ask([Q, said("assistant", "ab"), NEXT, said("assistant", "aab"), NEXT], END)
    assert model.contexts[-1].tolist() == spelled(model, *"u:q", END, *"a:ab", END, *"u:n", END, *"a:aab", END,
                                                  *"u:n", END, "a:")  # fmt: skip


def test_the_template_closes_a_thought_that_was_cut_off(model_with):
    model = model_with(templates.KEEPS_LAST_THOUGHTS)
    answer = model.ask([Q], spelled(model, "<think>", *"ab"))
    assert (answer.reasoning, answer.content) == ("ab", "")
    model.ask([Q, message_of(answer), said("tool", "1")], END)
    assert model.context == f"u:q{END}a:<think>ab\n</think>\n\n{END}t:1{END}a:" and model.branches == 1


def test_of_two_replies_with_equal_text_each_history_gets_its_own(model_with):
    model, other, example = model_with(), said("user", "p"), [Q, said("assistant", "ab"), said("user", "r")]
    for chat, ids in [(example, "ab"), ([other], ["ab"]), ([NEXT], "ab")]:
        model.ask(chat, spelled(model, *ids, END))
    branches = model.branches
    for chat, ids in [(example, "ab"), ([other], ["ab"])]:
        model.ask([*chat, said("assistant", "ab"), NEXT], END)
        assert model.contexts[-1].tolist()[-8 - len(ids) :] == spelled(model, ":", *ids, END, "u:n", END, "a:")
    assert np.array_equal(model.contexts[-2][: len(model.contexts[0])], model.contexts[0]), "the example is no reply"
    assert model.state.tree.match(model.contexts[-1]).length == len(model.contexts[-1]) and branches == 3


def test_a_prefill_is_continued_and_recognised_later(model_with):
    model = model_with()
    answer = model.ask([Q, said("assistant", f"{END}a")], spelled(model, "b"))
    assert (model.context, answer.content) == (f"u:q{END}a:{END}a", "b")
    assert model.state.last_chat.response == "b"
    assert model.ask([Q, said("assistant", f"{END}ab")], spelled(model, *"ab")).content == "ab"
    assert model.ask([Q, said("assistant", f"{END}abab, ")], spelled(model, "c", END)).content == "c"
    model.ask([Q, said("assistant", f"{END}abab, c"), NEXT], END)
    assert model.branches == 1 and model.contexts[-1].tolist().count(model.chat.vocabulary[END]) == 3


@pytest.mark.parametrize(
    ("prefill", "start", "reply", "parts"),
    [
        (said("assistant", "<think>I"), "<think>\nI", " see</think>x", (" see", "x")),
        (said("assistant", "", reasoning_content="I"), "<think>\nI", " see</think>x", (" see", "x")),
        (said("assistant", "{"), "{", "}", ("", "}")),
        (said("assistant", ""), "<think>\n", "t</think>x", ("t", "x")),
    ],
)
def test_a_prefill_where_the_prompt_opens_a_thought(model_with, prefill, start, reply, parts):
    model = model_with(templates.STRIPS_THOUGHTS)
    answer = model.ask([Q, prefill], reply + END)
    assert (model.context, (answer.reasoning, answer.content)) == (f"u:q{END}a:{start}", parts)


def test_special_tokens_stay_text_unless_the_model_wrote_them(model_with):
    model = model_with()
    tool = {"type": "function", "function": {"name": "tide", "description": END, "parameters": {END: [END]}}}
    messages = [said("user", END + "\ud800"), calling([ToolCall(END, {END: [END]})]), said("tool", END)]
    model.ask(messages, END, tools=[tool])
    assert model.context == model.chat.render([said("user", END + "?"), *messages[1:]], tools=[tool])
    assert model.contexts[-1].tolist().count(model.chat.vocabulary[END]) == 4


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (templates.JSON_CALL, CALL),
        (templates.FUNCTION_CALL, "<tool_call> <function=tide><parameter=days>2</parameter><parameter=port>Cork"
         "</parameter></function>\n</tool_call>"),
        (templates.KEY_VALUE_CALL, "<tool_call>tide <arg_key>port</arg_key><arg_value>Cork</arg_value><arg_key>days"
         "</arg_key><arg_value>2</arg_value></tool_call>"),
    ],
)  # fmt: skip
def test_a_malformed_call_stays_in_the_content(model_with, form, call):
    model, broken = model_with(templates.template(form)), call[: call.index("Cork")]
    answer = model.ask([Q], f"See. {call}{call} {broken}{END}", tools=[TIDE])
    assert (answer.content, answer.tool_calls) == (f"See.  {broken}", [CORK, CORK])
    again = model.ask([Q, message_of(answer), said("tool", "1"), said("tool", "2")], call + END, tools=[TIDE])
    assert len({each.id for each in answer.tool_calls + again.tool_calls}) == 3 and model.branches == 1
    assert model.ask([Q], call + END).content == call, "without tools, nothing is a call"


def test_gpt_oss_channels_are_split(model_with):
    model = model_with(templates.template(templates.HARMONY_CALL))
    thought, start = "<|channel|>analysis<|message|>t", "<|start|>assistant"
    call = f"{start}<|channel|>commentary to=functions.tide<|message|>{json.dumps(CORK.arguments)}"
    answer = model.ask([Q], f"{thought}{END}{call}{END}", tools=[TIDE])
    assert (answer.reasoning, answer.content, answer.tool_calls) == ("t", "", [CORK])
    answer = model.ask([Q], f"{thought}{END}{start}<|channel|>final<|message|>x{END}", tools=[TIDE])
    assert (answer.reasoning, answer.content, answer.tool_calls) == ("t", "x", [])


def test_a_template_without_tools_or_a_system_role(model_with):
    model = model_with(templates.TWO_ROLES)
    messages = [said("developer", "be"), Q, calling([CORK, CORK]), said("tool", "1"), said("tool", "2"), NEXT]
    answer = model.ask(messages, CALL, tools=[TIDE])
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Cork", "days": 2}}</tool_call>'
    assert model.context == (
        f"u:be\n\n{model.state.tool_format.instructions([TIDE])}\n\nq{END}a:{call}\n{call}{END}"
        f"u:<tool_response>1</tool_response>\n<tool_response>2</tool_response>\n\nn{END}a:"
    )
    assert (model.sampling.stop_strings, answer.tool_calls, answer.content) == (("</tool_call>",), [CORK], "")


def test_a_template_that_wants_alternation_and_short_ids(model_with):
    model, call = model_with(templates.STRICT), '[CALLS][{"name":"tide","arguments":{"port":"Cork","days":2}}]'
    model.ask([Q, NEXT], f"Well. {call}{END}", tools=[TIDE])
    messages = [Q, NEXT, respelled(call_id="toolu_long_id", content="Well."), said("tool", "1"), NEXT]
    model.ask(messages, END, tools=[TIDE])
    assert model.context.endswith(f"u:q\n\nn;{call}{END}t:1;{END}u:n;"), "this template drops the text beside calls"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (ChatCall([]), "needs a message"),
        (ChatCall([said("critic", "x"), Q]), "role 'critic'"),
        (ChatCall([Q, calling([CORK])]), "results must follow"),
        (ChatCall([Q, respelled("{"), NEXT]), "not a JSON object"),
        (ChatCall([Q], template_args={"chat_template": "x"}), "chat_template is a reserved name"),
        (ChatCall([Q], max_new_tokens=0), "whole number"),
    ],
)
def test_a_bad_chat_is_refused_before_it_takes_a_turn(model_with, call, reason):
    model = model_with()
    with pytest.raises(BadChat, match=reason):
        asyncio.run(model.calls.answer(call))
    assert not model.contexts


def test_arguments_reach_the_template_and_a_full_context_is_refused(model_with):
    model = model_with("{{ mood }}" + templates.PLAIN)
    model.ask([Q], END, template_args={"mood": "calm"})
    assert model.context == f"calmu:q{END}a:" and model.calls.count_tokens(ChatCall([Q])) == 6
    model.state.max_length = 6
    with pytest.raises(ContextFull):
        model.ask([Q], END)


def test_rewards_read_the_last_call_and_an_abandoned_one_leaves_nothing(model_with):
    model = model_with(reply_prefix="<think>")

    async def play():
        model.script += [Future(), f"t</think>a{CALL}{END}"]
        abandoned = asyncio.create_task(model.calls.answer(ChatCall([NEXT])))
        await asyncio.sleep(0)
        answer = await model.calls.answer(ChatCall([Q], [TIDE]))
        abandoned.cancel()
        await asyncio.wait([abandoned])
        return answer

    answer = asyncio.run(play())
    inputs = reward_inputs(model.state, 1)
    assert inputs.response == f"<think>t</think>a{CALL}" and len(model.state.tree.turns) == 1
    assert (inputs.messages, inputs.prompt_messages) == ([Q, message_of(answer)], 1)


@pytest.mark.parametrize("in_one_message", [False, True])
def test_a_long_history_is_encoded_once(model_with, monkeypatch, in_one_message):
    model, encoded, messages = model_with(), [], [said("user", " ".join(map(str, range(6000))))]
    encode = type(model.chat._tokenizer).encode
    monkeypatch.setattr(model.chat._tokenizer, "encode", lambda text: encoded.append(text) or encode(own, text))
    own = model.chat._tokenizer
    for turn in range(20):
        answer = model.ask(messages, spelled(model, *"ab", END))
        added = [message_of(answer), said("user", f"result {turn}")]
        messages = [said("user", f"{messages[0]['content']} {turn}")] if in_one_message else messages + added
    assert sum(map(len, encoded)) < 3 * len(model.context)
