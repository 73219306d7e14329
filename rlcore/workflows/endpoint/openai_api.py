"""OpenAI's chat completions: from a request to a call, and from its answer to a response."""

import json
import time
from contextlib import suppress
from typing import Any
from uuid import uuid4

import openai
from openai.types import CompletionUsage, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rlcore.chat.format import Message
from rlcore.workflows.calls import ChatAnswer, ChatCall
from rlcore.workflows.endpoint.bodies import UNCONSTRAINED, Fields, parsed, unsupported

KEEP_ALIVE = ": keep-alive\n\n"
_UNSUPPORTED = {
    "functions": "use tools",
    "logprobs": "log-probs go to the trainer only",
    "audio": "the model writes only text",
    "web_search_options": "the endpoint runs no tools",
}


def read_call(request: Fields) -> ChatCall:
    _refuse_unsupported(request)
    template_args = dict(request.get("chat_template_kwargs", dict, {}))  # as vLLM and SGLang name them
    if effort := request.get("reasoning_effort", str, None):
        template_args = (
            {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        ) | template_args
    return ChatCall(
        [_message(each) for each in request.objects("messages")],
        [] if request.values.get("tool_choice") == "none" else [_tool(each) for each in request.objects("tools")],
        request.count("max_completion_tokens") or request.count("max_tokens"),
        request.stop_strings("stop"),
        template_args,
    )


def response(request: Fields, answer: ChatAnswer) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.content or (None if answer.tool_calls else "")}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = _tool_calls(answer)
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(answer)}
    values = _heading(request, answer) | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
    return _checked(ChatCompletion, values)


def events(request: Fields, answer: ChatAnswer) -> str:
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": None if answer.tool_calls else ""}]
    deltas += [{"reasoning_content": answer.reasoning}] if answer.reasoning else []
    deltas += [{"content": answer.content}] if answer.content else []
    deltas += [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(_tool_calls(answer))]
    ends = [*((delta, None) for delta in deltas), ({}, _finish_reason(answer))]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": own, "finish_reason": end}]} for own, end in ends
    ]
    if request.object("stream_options").values.get("include_usage"):
        chunks.append({"choices": [], "usage": _usage(answer)})
    heading = _heading(request, answer) | {"object": "chat.completion.chunk"}
    lines = [json.dumps(_checked(ChatCompletionChunk, heading | chunk)) for chunk in chunks]
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


def error_event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def model(name: str, context: int, max_new_tokens: int) -> dict[str, Any]:
    values = {"id": name, "object": "model", "created": 0, "owned_by": "rlcore", "max_model_len": context}
    return _checked(Model, values)


def model_list(only: dict[str, Any]) -> dict[str, Any]:
    return {"object": "list", "data": [only]}


def _refuse_unsupported(request: Fields) -> None:
    for name, reason in _UNSUPPORTED.items():
        if request.values.get(name):
            raise unsupported(name, reason)
    if request.get("n", int, 1) != 1:
        raise unsupported("n", "send a request for each reply, and each becomes a branch")
    if request.values.get("tool_choice") not in (None, "auto", "none"):
        raise unsupported("tool_choice", UNCONSTRAINED)
    if request.object("response_format").get("type", str, "text") != "text":
        raise unsupported("response_format", UNCONSTRAINED)


def _message(given: Fields) -> Message:
    role = given.get("role", str)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise given.refusal("role", "must be system, developer, user, assistant or tool")
    message: Message = {"role": "system" if role == "developer" else role, "content": given.text("content")}
    if role == "tool":
        message["tool_call_id"] = given.get("tool_call_id", str)
    if role == "assistant":
        if reasoning := given.get("reasoning_content", str, "") or given.get("reasoning", str, ""):
            message["reasoning_content"] = reasoning
        if calls := [_tool_call(each) for each in given.objects("tool_calls")]:
            message["tool_calls"] = calls
    return message


def _tool_call(given: Fields) -> dict[str, Any]:
    function = given.object("function")
    arguments = function.values.get("arguments")
    if not isinstance(arguments, dict):
        arguments = function.get("arguments", str, "") or "{}"
        with suppress(ValueError):
            arguments = value if isinstance(value := parsed(arguments), dict) else arguments
    called = {"name": function.get("name", str), "arguments": arguments}
    return {"type": "function", "id": given.get("id", str), "function": called}


def _tool(given: Fields) -> dict[str, Any]:
    if given.get("type", str, "function") != "function":
        raise given.refusal("type", "must be function")
    function = given.object("function")
    schema = {
        "name": function.get("name", str),
        "description": function.get("description", str, ""),
        "parameters": function.get("parameters", dict, {"type": "object", "properties": {}}),
    }
    return {"type": "function", "function": schema}


def _tool_calls(answer: ChatAnswer) -> list[dict[str, Any]]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in answer.tool_calls
    ]


def _finish_reason(answer: ChatAnswer) -> str:
    return "tool_calls" if answer.tool_calls and answer.finish_reason == "stop" else answer.finish_reason


def _usage(answer: ChatAnswer) -> dict[str, Any]:
    read, written = answer.prompt_tokens, answer.reply_tokens
    return CompletionUsage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written).to_dict()


def _heading(request: Fields, answer: ChatAnswer) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid4().hex}",
        "created": int(time.time()),
        "model": request.values["model"],
        "rlcore_turn": answer.turn,
    }


def _checked(kind: type[openai.BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """Against the client's own type."""
    kind.model_validate(values)
    return values
