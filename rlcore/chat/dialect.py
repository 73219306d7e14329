"""Chat templates disagree on how a message is spelled. This finds out what one expects, and respells messages for it.

For example, Qwen2.5's template needs a call's arguments as an object and DeepSeek's needs them as JSON text. A message
that a template already writes rightly is given to it unchanged.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlcore.chat.thoughts import THOUGHT_FIELDS, split_thought, with_tags

Message = dict[str, Any]
Tool = dict[str, Any]

PROBE = "rlcore_probe"
PROBE_QUESTION: Message = {"role": "user", "content": "question"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
PROBE_TOOL: Tool = {"type": "function", "function": {"name": "a_tool", "description": "x", "parameters": _PARAMETERS}}
_ID_LENGTH = 9  # Mistral's templates take no other
_PROBE_ID = "0" * _ID_LENGTH
_STANDARD_ROLES = {"developer": "system"} | dict.fromkeys(
    ["function", "function_response", "ipython", "observation", "tool_response", "tool_results"], "tool"
)


def probe_call(arguments: Any = None, content: str | None = "", call_id: str = _PROBE_ID) -> Message:
    function = {"name": PROBE, "arguments": arguments or {"x": "y"}}
    calls = [{"type": "function", "id": call_id, "function": function}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def probe_result(role: str = "tool", content: str = "result") -> Message:
    return {"role": role, "name": PROBE, "tool_call_id": _PROBE_ID, "content": content}


@dataclass(frozen=True)
class Dialect:
    """What one template expects. It is found by rendering made-up messages, the probes, and searching the text."""

    empty_content: str | None = ""  # the content of a message that is only a call
    takes_object_arguments: bool = True
    takes_text_arguments: bool = False
    needs_short_ids: bool = False
    needs_wrapped_tools: bool = False  # as {"type": "function", "function": ...}
    thought_field: str | None = None  # without one, a thought stands in the content, between think tags
    roles: dict[str, str] = field(
        default_factory=dict
    )  # roles that the template does not know, and their standard names

    @classmethod
    def of(cls, render: Callable[[list[Message], list[Tool] | None], str]) -> "Dialect":
        """`render` gives the template's text for a finished chat and its tools, or "" if the template raises."""

        def reply(message: Message, tool: Tool = PROBE_TOOL) -> str:
            return render([PROBE_QUESTION, message], [tool])

        as_object, as_text = {"x": "y"}, '{"x":  "y"}'  # only a template that copies the text keeps both spaces
        forms = [(content, arguments) for content in ("", None) for arguments in (as_object, as_text)]
        empty, arguments = next((form for form in forms if PROBE in reply(probe_call(form[1], form[0]))), forms[0])
        call, from_object = probe_call(arguments, empty), reply(probe_call(as_object, empty))
        takes_text = as_text in reply(probe_call(as_text, empty))
        thinking = ({"role": "assistant", "content": "reply", name: PROBE} for name in THOUGHT_FIELDS)

        def with_role(role: str, standard: str) -> str:
            if standard == "system":
                return render([{"role": role, "content": "rlcore_text"}, PROBE_QUESTION], None)
            return render([PROBE_QUESTION, call, probe_result(role, "rlcore_text")], [PROBE_TOOL])

        def is_synonym(role: str, standard: str) -> bool:
            text = with_role(role, standard)
            return "rlcore_text" not in text or text == with_role(standard, standard)

        return cls(
            empty_content=empty,
            takes_object_arguments=not takes_text or (PROBE in from_object and repr(as_object) not in from_object),
            takes_text_arguments=takes_text,
            needs_short_ids=bool(reply(call)) and not reply(probe_call(arguments, empty, call_id="call_1")),
            needs_wrapped_tools="a_tool" in reply(call) and "a_tool" not in reply(call, PROBE_TOOL["function"]),
            thought_field=next((list(message)[-1] for message in thinking if PROBE in reply(message)), None),
            roles={role: standard for role, standard in _STANDARD_ROLES.items() if is_synonym(role, standard)},
        )

    def messages(self, messages: list[Message]) -> list[Message]:
        respelled = [self._message(message) for message in messages]
        return _with_short_ids(respelled) if self.needs_short_ids else respelled

    def tools(self, tools: list[Tool]) -> list[Tool]:
        return list(map(_wrapped, tools)) if self.needs_wrapped_tools else tools

    def with_thought_in_place(self, message: Message) -> Message:
        """Moves a thought from whichever field holds it to where the template looks for it."""
        if not any(name in message for name in THOUGHT_FIELDS):
            return message
        thought = next((message[name] for name in THOUGHT_FIELDS if (message.get(name) or "").strip()), None)
        rest = {name: value for name, value in message.items() if name not in THOUGHT_FIELDS}
        if thought is None:
            return rest
        if self.thought_field:
            return rest | {self.thought_field: thought}
        return rest | {"content": with_tags(thought) + (message.get("content") or "")}

    def _message(self, message: Message) -> Message:
        role = self.roles.get(message["role"], message["role"])
        if len(message) == 2 and role == message["role"] and isinstance(message.get("content"), str):
            return message
        # A template may ask only whether a field is there, so one without a value must go.
        message = {name: value for name, value in message.items() if value is not None and value != []}
        message = self.with_thought_in_place(message | {"role": role, "content": message.get("content", "")})
        if "tool_calls" in message:
            message["tool_calls"] = list(map(self._call, message["tool_calls"]))
            if self.empty_content is None and not split_thought(message["content"])[1].strip():
                message["content"] = None
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if "function" not in call:
            function = {name: value for name, value in call.items() if name not in ("id", "type")}
            call = {name: call[name] for name in ("id",) if name in call} | {"function": function}
        function = call["function"]
        arguments = function.get("arguments")
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            arguments = {}
        if isinstance(arguments, str) and not self.takes_text_arguments:
            arguments = _parsed_arguments(arguments, function["name"])
        elif not isinstance(arguments, str) and not self.takes_object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def _parsed_arguments(text: str, name: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of the call of {name} are not a JSON object: {text!r:.80}")
    return arguments


def _wrapped(tool: Tool) -> Tool:
    if "function" in tool:
        return tool
    function = {"parameters" if name == "input_schema" else name: tool[name] for name in tool if name != "type"}
    return {"type": "function", "function": function}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Rewrites call ids to the length that Mistral needs. A result without an id answers the oldest open call."""
    respelled, unanswered = [], list[str]()
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [_short_id(call.get("id") or f"{place}.{number}") for number, call in enumerate(calls)]
            message = message | {
                "tool_calls": [call | {"id": own} for call, own in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] == "tool" and (own := message.get("tool_call_id") or next(iter(unanswered), None)):
            message = message | {"tool_call_id": _short_id(own)}
            unanswered = [other for other in unanswered if other != message["tool_call_id"]]
        respelled.append(message)
    return respelled


def _short_id(call_id: Any) -> str:
    text = str(call_id)
    return text if len(text) == _ID_LENGTH else hashlib.sha256(text.encode()).hexdigest()[:_ID_LENGTH]
