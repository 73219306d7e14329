"""How a model is told of tools and how it calls them, as its own chat template shows."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from rlcore.tasks.chat import ChatFormat, Message

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PROBE = "rlcore_probe"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    """A template that knows no tools gets the widespread <tool_call> form, explained in the system message."""

    is_native: bool = False
    marker: str | None = _OPEN  # what precedes a call's JSON; None if its calls are no JSON

    @classmethod
    def of(cls, chat: ChatFormat) -> "ToolFormat":
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        tools = [{"type": "function", "function": {"name": _PROBE, "description": "x", "parameters": parameters}}]
        call = {"type": "function", "id": "call00000", "function": {"name": _PROBE, "arguments": {"x": "y"}}}
        question: list[Message] = [{"role": "user", "content": "question"}]
        prompt = reply = ""
        with suppress(Exception):  # a template can raise anything
            prompt = chat.render(question, tools=tools)
            text = chat.render_finished(
                [*question, {"role": "assistant", "content": "", "tool_calls": [call]}], tools=tools
            )
            reply = text[len(commonprefix([prompt, text])) :].rpartition("</think>")[2]  # noqa: RUF071 (no paths)
        if _PROBE not in prompt:
            return cls()
        if _PROBE not in reply:  # it only explains the form
            return cls(True, _OPEN if _OPEN in prompt else "")
        found = cls(True, re.split(r'\[?\s*\{\s*"', reply)[0].strip())
        return found if found.calls_in(reply) == [ToolCall(_PROBE, {"x": "y"})] else cls(True, None)

    def instructions(self, tools: list[dict[str, Any]]) -> str:
        if self.is_native or not tools:
            return ""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        call = f'{_OPEN}{{"name": "the name", "arguments": {{"an argument": "its value"}}}}{_CLOSE}'
        return f"You can use these tools:\n{listed}\nTo use one, write {call} and wait for its result."

    def stop_strings(self, tools: list[dict[str, Any]]) -> tuple[str, ...]:
        """A model that has not learned the form would go on to invent the result."""
        return (_CLOSE,) if tools and not self.is_native else ()

    def calls_in(self, reply: str) -> list[ToolCall]:
        """Those that are well formed, and not merely thought of."""
        if self.marker is None:
            raise ValueError("this model's chat template does not write tool calls as JSON; parse the reply's text")
        said = reply.rpartition("</think>")[2].partition("<think>")[0]
        calls = []
        for text in said.split(self.marker)[1:] if self.marker else [said.strip().removeprefix("<|python_tag|>")]:
            with suppress(ValueError, RecursionError):
                value, _ = json.JSONDecoder().raw_decode(text.lstrip())
                calls += [call for each in (value if isinstance(value, list) else [value]) if (call := _call(each))]
        return calls

    def result_message(self, call: ToolCall, result: str) -> Message:
        if self.is_native:
            return {"role": "tool", "name": call.name, "tool_call_id": "call00000", "content": result}
        return {"role": "user", "content": f"<tool_response>{result}</tool_response>"}


def _call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None
