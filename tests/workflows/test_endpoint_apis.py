"""What OpenAI's and Anthropic's own clients send to the endpoint, and what they get."""

import json

import anthropic
import openai
import pytest

from rlcore.config.schema.tasks import EndpointConfig
from tests.support import templates
from tests.support.agents import ASK, anthropic_of, openai_of, run_agent
from tools.scripted_episodes import play

CALL = '<tool_call>{ "name":"tide",   "arguments":{"port":"Åbo","days":%d}}</tool_call>'
THINKS_AND_CALLS = f"<think>\nlook it up\n</think>\n\nOne moment.{CALL % 1}{CALL % 2}"
ARGUMENTS = [{"port": "Åbo", "days": 1}, {"port": "Åbo", "days": 2}]
TIDE = {"name": "tide", "input_schema": templates.PARAMETERS}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def complete(client, streams, **request):
    if not streams:
        return client.chat.completions.create(model="any", **request)
    with client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **request) as stream:
        return stream.until_done().current_completion_snapshot


def create(client, streams, **request):
    request = {"model": "any", "max_tokens": 1000} | request
    if not streams:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        text = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert text == "".join(block.text for block in message.content if block.type == "text")
    return message


def check_the_second_turn_continues_the_first(model, state):
    first, second = (request.context for request in model.requests)
    assert first.startswith('T:[{"type": "function", "function": {"name": "tide"') and "s:Be brief.<|end|>u:hi" in first
    assert second == f"{first}{THINKS_AND_CALLS}<|end|>t:low<|end|>t:high<|end|>a:"
    assert len(state.tree.turns) == 2 and not state.tree.forks


@pytest.mark.parametrize("streams", [False, True])
def test_openai_with_tools_and_reasoning(model_of, streams):
    def agent(episode):
        client, messages = openai_of(episode), [{"role": "developer", "content": "Be brief."}, *ASK]
        first = complete(client, streams, messages=messages, tools=[templates.TIDE], temperature=0.1, top_p=0.2)
        message = first.choices[0].message
        assert (message.content, message.reasoning_content) == ("One moment.", "look it up")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert first.choices[0].finish_reason == "tool_calls" and (first.model, first.rlcore_turn) == ("any", 0)
        assert first.usage.completion_tokens == len(THINKS_AND_CALLS.encode()) + 1
        messages.append(message.model_dump())  # with its nulls
        for call, text in zip(message.tool_calls, ["low", "high"], strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": text}]})
        last = complete(client, streams, messages=messages, tools=[templates.TIDE]).choices[0]
        assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("At noon.", None, "stop")

    model = model_of([THINKS_AND_CALLS, "At noon."])
    run_agent(agent, state := model.episode())
    check_the_second_turn_continues_the_first(model, state)
    assert {(request.sampling.temperature, request.sampling.top_p) for request in model.requests} == {(1.0, 1.0)}


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_with_tools_and_thinking(model_of, streams):
    def agent(episode):
        client, request = anthropic_of(episode), {"system": "Be brief.", "tools": [TIDE], "thinking": THINKING}
        first = create(client, streams, messages=ASK, **request)
        thought, text, *calls = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("look it up", "One moment.", "tool_use")
        assert thought.signature and [call.input for call in calls] == ARGUMENTS
        assert first.usage.output_tokens == len(THINKS_AND_CALLS.encode()) + 1
        counted = client.messages.count_tokens(model="any", messages=ASK, **request)
        assert counted.input_tokens == first.usage.input_tokens == len(state.tree.ids) - first.usage.output_tokens
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text}
            for call, text in zip(calls, ["low", [{"type": "text", "text": "high"}]], strict=True)
        ]
        messages = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        last = create(client, streams, messages=messages, **request)
        assert ([block.text for block in last.content], last.stop_reason) == (["At noon."], "end_turn")
        assert last.rlcore_turn == 1

    model = model_of([THINKS_AND_CALLS, "At noon."])
    run_agent(agent, state := model.episode())
    check_the_second_turn_continues_the_first(model, state)


@pytest.mark.parametrize("streams", [False, True])
def test_a_request_lowers_the_length_and_adds_stop_strings(model_of, streams):
    def agent(episode):
        ours, theirs = openai_of(episode), anthropic_of(episode)
        requests = [{"max_tokens": 3}, {"stop": "tw"}, {"max_completion_tokens": 10**6}]
        choices = [complete(ours, streams, messages=ASK, **own).choices[0] for own in requests]
        ends = [(each.message.content, each.finish_reason) for each in choices]
        assert ends == [("one", "length"), ("one ", "stop"), ("one two", "stop")]
        messages = [create(theirs, streams, messages=ASK, **own) for own in [requests[0], {"stop_sequences": ["tw"]}]]
        ends = [(each.content[0].text, each.stop_reason, each.stop_sequence) for each in messages]
        assert ends == [("one", "max_tokens", None), ("one ", "stop_sequence", "tw")]

    model = model_of(lambda _: "one two")
    run_agent(agent, model.episode())
    assert [request.sampling.max_new_tokens for request in model.requests] == [3, 256, 256, 3, 256]


def test_the_first_block_is_text_unless_thinking_was_asked_for(model_of):
    def agent(episode):
        prefilled = [*ASK, {"role": "assistant", "content": "It is"}]
        texts = [create(anthropic_of(episode), False, messages=own).content[0].text for own in (ASK, ASK, prefilled)]
        assert texts == ["yes", "", " so"]

    model = model_of(["<think>hm</think>yes", "", " so"])
    run_agent(agent, model.episode())
    assert model.requests[2].context == "u:hi<|end|>a:It is"


def test_a_request_switches_thinking_off_and_hides_tools(model_of):
    def agent(episode):
        complete(openai_of(episode), False, messages=ASK, extra_body={"chat_template_kwargs": {"enable_thinking": 7}})
        complete(
            openai_of(episode), False, messages=ASK, reasoning_effort="none", tools=[templates.TIDE], tool_choice="none"
        )
        create(
            anthropic_of(episode),
            False,
            messages=ASK,
            thinking={"type": "disabled"},
            tools=[TIDE],
            tool_choice={"type": "none"},
        )

    model = model_of(lambda _: "ok", "{{ enable_thinking }}" + templates.PLAIN)
    run_agent(agent, model.episode())
    assert [each.context for each in model.requests] == [f"{own}u:hi<|end|>a:" for own in (7, False, False)]


def test_models_and_routes_that_are_not_served(model_of):
    def agent(episode):
        ours, theirs = openai_of(episode), anthropic_of(episode)
        assert [(each.id, each.max_model_len) for each in ours.models.list()] == [("rlcore", 4096)]
        assert [(each.id, each.max_tokens) for each in theirs.models.list()] == [("rlcore", 256)]
        assert ours.models.retrieve("a/b").id == "a/b" and theirs.models.retrieve("c").id == "c"
        with pytest.raises(openai.NotFoundError, match=r"does not serve POST /v1/responses.*chat_completions"):
            ours.responses.create(model="any", input="hi")
        with pytest.raises(anthropic.NotFoundError) as raised:
            theirs.messages.batches.list()
        assert raised.value.body["error"]["type"] == "not_found_error"
        bare = ours.with_options(base_url=episode.base_url.removesuffix("/v1"))
        assert complete(bare, False, messages=ASK).choices[0].message.content == "ok"

    run_agent(agent, model_of(["ok"]).episode())


def test_what_would_change_the_meaning_is_refused_unless_the_recipe_drops_it(model_of):
    def user(block):
        return {"messages": [{"role": "user", "content": [block]}]}

    for_openai = {
        "n is not supported": {"n": 2},
        "add tool_choice to workflow.endpoint.ignore": {"tool_choice": "required", "tools": [templates.TIDE]},
        "response_format is not": {"response_format": {"type": "json_object"}},
        r"messages\[0\].content\[0\].type is .+image_url": user({"type": "image_url", "image_url": {"url": "data:,"}}),
        "max_tokens must be at least 1": {"max_tokens": 0},
        "stop must be at most 16": {"stop": ["a"] * 17},
        "chat_template is a reserved name": {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}},
    }
    for_anthropic = {
        "tool_choice is not": {"tool_choice": {"type": "any"}, "tools": [TIDE]},
        "output_config is not": {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        "reads only text": user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}),
        "a tool that Anthropic defines": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
    }

    def agent(episode):
        for message, request in for_openai.items():
            with pytest.raises(openai.BadRequestError, match=message):
                complete(openai_of(episode), False, **{"messages": ASK} | request)
        for message, request in for_anthropic.items():
            with pytest.raises(anthropic.BadRequestError, match=message):
                create(anthropic_of(episode), True, **{"messages": ASK} | request)
        assert not model.requests
        complete(openai_of(episode), False, messages=ASK, logprobs=True, n=1)

    model = model_of(["ok"])
    run_agent(agent, model.episode(), endpoint=EndpointConfig(ignore=["logprobs"]))


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_context_gives_the_error_after_which_agents_compact(model_of, streams):
    def agent(episode):
        long = [{"role": "user", "content": "x" * 95}]
        with pytest.raises(openai.BadRequestError, match=r"maximum context length is 99 tokens.*in 100 tok") as raised:
            complete(openai_of(episode), streams, messages=long)
        assert raised.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 100 tokens > 99 maximum"):
            create(anthropic_of(episode), streams, messages=long)
        create(anthropic_of(episode), streams, messages=ASK)

    run_agent(agent, state := model_of(["ok"]).episode(max_length=100))
    assert state.finish_reason == "stop"


def test_a_limit_still_ends_an_agent_whose_other_sub_agent_has_gone_on(model_of):
    def agent(episode):
        try:
            complete(openai_of(episode), False, messages=[{"role": "user", "content": "x" * 95}])
        finally:
            complete(openai_of(episode), False, messages=ASK)

    assert run_agent(agent, state := model_of(["ok"]).episode(max_length=100)) is None
    assert state.finish_reason == "length"


def test_an_agent_that_dies_of_a_limit_has_not_failed(model_of):
    def agent(episode):
        client, ending = (openai_of, anthropic_of)[episode.row["anthropic"]](episode), episode.row["ending"]
        try:
            while True:
                (complete, create)[episode.row["anthropic"]](client, False, messages=ASK)
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            assert error.response.request.headers["x-stainless-retry-count"] == "0"
            if ending == "wrapped":
                raise RuntimeError("the framework's own") from error
            if ending == "uncaught":
                raise
        raise KeyError(f"a fault of its own, with {episode.api_key}")

    model = model_of(lambda _: "ok")
    rows = [{"anthropic": own, "ending": ending} for ending in ("uncaught", "wrapped", "fault") for own in (0, 1)]
    results = play(agent, states := [model.episode(row, max_turns=2) for row in rows])
    assert results[:4] == [None] * 4 and all("of its own, with ***" in each.reason for each in results[4:])
    assert {(len(state.tree.turns), state.finish_reason) for state in states} == {(2, "length")}
