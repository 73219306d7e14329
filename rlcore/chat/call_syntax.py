"""The forms in which models write tool calls, and how the calls are read from a reply.

A model in training writes anything. So reading takes linear time and never raises, and a call that is malformed or cut
off is skipped without losing the others. transformers' `parse_response` is made for serving and promises none of that.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rlcore.chat import thoughts


@dataclass(frozen=True)
class ToolCall:
    """A tool call that the model has written."""

    name: str  # the tool's name
    arguments: dict[str, Any]  # the arguments, by name
    id: str | None = field(default=None, compare=False)  # some templates use it to match a result to its call


Parsed = tuple[list[ToolCall], int]  # the calls at the start of a text, and how many characters they take
_NOTHING: Parsed = ([], 0)


class CallSpan(NamedTuple):
    """Calls that are written together, and the characters of the reply that they take."""

    calls: list[ToolCall]
    start: int
    end: int


@dataclass(frozen=True)
class CallSyntax:
    opener: str  # a regular expression for what begins a call
    read: Callable[[str], Parsed]  # gets the text from one opener to the next
    is_typed: bool = True  # if not, every argument is written as plain text
    wrapper: str = ""  # text that may stand before the opener, and belongs to the call
    closer: str = ""  # a regular expression for what belongs to the call after all that `read` takes

    def calls_in(self, reply: str, tools: list[dict[str, Any]]) -> list[ToolCall]:
        """The reply's calls, except those inside a thought. A think tag within an argument is only text."""
        return [call for span in self.spans_in(reply, tools) for call in span.calls]

    def spans_in(self, reply: str, tools: list[dict[str, Any]]) -> list[CallSpan]:
        opener, closer = re.compile(self.opener), re.compile(self.closer)
        boundary = re.compile(f"{thoughts.OPEN}|{thoughts.CLOSE}|{self.opener}")
        spans: list[CallSpan] = []
        at = 0
        while at < len(reply) and (found := boundary.search(reply, at)):
            if found[0] == thoughts.OPEN:
                if (close := reply.find(thoughts.CLOSE, found.end())) < 0:
                    break
                at = close + len(thoughts.CLOSE)
            elif found[0] == thoughts.CLOSE:  # the thought was opened before this text, so all so far lay inside it
                spans, at = [], found.end()
            else:
                next_start = max(found.end(), found.start() + 1)  # an opener may be empty
                following = opener.search(reply, next_start)
                own, length = self.read(reply[found.end() : following.start() if following else len(reply)])
                start, end = found.start(), found.end() + length
                if own:
                    if self.wrapper and (before := reply[at:start].rstrip()).endswith(self.wrapper):
                        start = at + len(before) - len(self.wrapper)
                    end = closed.end() if (closed := closer.match(reply, end)) else end
                    spans.append(CallSpan([self._typed(call, tools) for call in own], start, end))
                at = max(end, next_start)
        return spans

    def _typed(self, call: ToolCall, tools: list[dict[str, Any]]) -> ToolCall:
        return call if self.is_typed else replace(call, arguments=_typed_arguments(call.name, call.arguments, tools))


def json_after(marker: str) -> CallSyntax:
    """`{"name": "add", "arguments": {"a": 1}}` or a list of such, after the marker. A closing tag may follow."""
    return CallSyntax(re.escape(marker), _read_json, closer=r"\s*+" + re.escape(f"{marker[:1]}/{marker[1:]}"))


_BETWEEN_VALUES = re.compile(r"[\s;,]*")
_DECODER = json.JSONDecoder()


def _read_json(text: str) -> Parsed:
    calls: list[ToolCall] = []
    end = 0
    while decoded := _json_at(text, end):
        value, end = decoded
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                calls += _call(each.get("name"), each.get("arguments", each.get("parameters", {})), each.get("id"))
    return calls, end


def _json_at(text: str, start: int) -> tuple[Any, int] | None:
    """The next JSON value, and where it ends."""
    gap = _BETWEEN_VALUES.match(text, start)
    assert gap
    with suppress(ValueError, RecursionError):
        return _DECODER.raw_decode(text, gap.end())
    return None


def _call(name: Any, arguments: Any, call_id: Any = None) -> list[ToolCall]:
    """The call, if its parts are well formed. Some models write the arguments as a string that holds their JSON."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return []
    return [ToolCall(name, arguments, call_id if isinstance(call_id, str) else None)]


def _name_then_json(head: str) -> Callable[[str], Parsed]:
    """A reader for calls whose arguments are JSON. `head` matches all that precedes them, and captures the name."""
    pattern = re.compile(head)

    def read(text: str) -> Parsed:
        if (named := pattern.match(text)) and (decoded := _json_at(text, named.end())):
            return _call(named[1], decoded[0]), decoded[1]
        return _NOTHING

    return read


def _tagged(head: str, argument: str, end: str, next_argument: str) -> Callable[[str], Parsed]:
    """A reader for calls written in tags. `head` captures the name, and `argument` a key and a value."""
    head_pattern, argument_pattern, end_pattern = (re.compile(each, re.DOTALL) for each in (head, argument, end))

    def read(text: str) -> Parsed:
        if not (named := head_pattern.match(text)):
            return _NOTHING
        arguments, at = {}, named.end()
        while found := argument_pattern.match(text, at):
            if next_argument in found[2]:  # the value was never closed, and has swallowed the next one
                return _NOTHING
            arguments[found[1].strip()], at = found[2], found.end()
        ended = end_pattern.match(text, at)
        return ([ToolCall(named[1], arguments)], ended.end()) if ended else _NOTHING

    return read


_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def _read_harmony(text: str) -> Parsed:
    """A message is a call if its header names a recipient. The model's thoughts are messages without one."""
    header, _, body = text.partition("<|message|>")
    recipient = _RECIPIENT.search(header)
    decoded = _json_at(body, 0) if recipient else None
    return _call(recipient[1], decoded[0]) if recipient and decoded else [], len(text)


# Qwen2.5, Qwen3 and many others: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
TOOL_CALL_JSON = json_after("<tool_call>")
# Llama 3: the JSON is all that the reply says.
BARE_JSON = CallSyntax(rf"(?:\A|(?<={thoughts.CLOSE}))(?=\s*+[\[{{])|<\|python_tag\|>", _read_json)
# Qwen3-Coder, Qwen3.5 and Nemotron: <function=add><parameter=a>1</parameter></function>, each part on its own line.
FUNCTION_TAGS = CallSyntax(
    "<function=",
    _tagged(r"([^\s<>]++)>", r"\s*+<parameter=([^<>]++)>\n?+(.*?)\n?</parameter>", r"\s*+</function>", "\n<parameter="),
    is_typed=False,
    wrapper="<tool_call>",
    closer=r"\s*+</tool_call>",
)
# GLM: <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
KEY_VALUE_TAGS = CallSyntax(
    "<tool_call>",
    _tagged(
        r'\s*+([^\s<>{}"]++)',
        r"\s*+<arg_key>([^<>]++)</arg_key>\s*+<arg_value>(.*?)</arg_value>",
        r"\s*+</tool_call>",
        "</arg_key>",
    ),
    is_typed=False,
)
# GPT-OSS: <|channel|>commentary to=functions.add<|message|>{"a": 1}<|call|>
HARMONY = CallSyntax(r"\A|<\|start\|>|<\|end\|>", _read_harmony)
# DeepSeek: a token, the name and the arguments, which V3 and R1 put in a code fence. Its tokens have full-width bars.
_BAR, _GAP = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_SEPARATOR = f"<{_BAR}tool{_GAP}sep{_BAR}>"
DEEPSEEK = CallSyntax(
    f"<{_BAR}tool{_GAP}call{_GAP}begin{_BAR}>",
    _name_then_json(rf"(?:function{_SEPARATOR})?([^\s<`{{]++)(?:{_SEPARATOR}|\s*+```(?:json)?)"),
    wrapper=f"<{_BAR}tool{_GAP}calls{_GAP}begin{_BAR}>",
    closer=rf"(?:\s*+```)?(?:\s*+<{_BAR}tool{_GAP}calls?{_GAP}end{_BAR}>)*",
)
KNOWN = (TOOL_CALL_JSON, FUNCTION_TAGS, KEY_VALUE_TAGS, HARMONY, DEEPSEEK, BARE_JSON)


_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_PYTHON_CHARACTERS = 20_000  # Python's parser does not take linear time on every text
_MAX_SCHEMA_DEPTH = 8  # a schema may refer to itself


def _typed_arguments(name: str, written: dict[str, str], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Converts arguments that were written as plain text, where only the tool's schema tells "7" from 7.

    A value that does not fit its schema stays text, so that the tool can tell the model what is wrong.
    """
    functions = (_part(tool, "function") or tool for tool in tools)
    parameters = next((_part(function, "parameters") for function in functions if function.get("name") == name), {})
    properties = _part(parameters, "properties")
    return {key: _value(text, _allowed_types(properties.get(key), parameters)) for key, text in written.items()}


def _value(text: str, allowed: set[str]) -> Any:
    """The text's value if its type is allowed, or else the text. An empty `allowed` allows every type."""
    value = text if allowed == {"string"} else _decoded(text.strip())
    if isinstance(value, float) and value.is_integer() and "integer" in allowed and "number" not in allowed:
        return int(value)
    kind = _TYPE_NAMES[type(value)]
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _decoded(text: str) -> Any:
    """JSON, or else Python's spelling, in which Jinja writes `True`, `None` and `['a']`; or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("[", "{", "True", "False", "None")) and len(text) <= _MAX_PYTHON_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def _allowed_types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    # Public data sets of tools often give Python's name for text.
    allowed = {known for known in _TYPE_NAMES.values() if known in names} | ({"string"} if "str" in names else set())
    allowed |= {_TYPE_NAMES.get(type(option), "string") for option in _list(schema, "enum")}
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in _list(schema, key)]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = _part(target, step)
        choices.append(target)
    allowed = allowed.union(*(_allowed_types(choice, root, depth + 1) for choice in choices))
    return allowed | {"null"} if allowed and schema.get("nullable") else allowed


def _part(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def _list(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
