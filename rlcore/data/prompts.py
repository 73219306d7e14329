"""From a row to what its chat template gets. SFT, DPO and RL all go through here, so they render a chat in one way."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any, NamedTuple

from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.reply_text import reply_text
from rlcore.chat.roles import with_instructions
from rlcore.chat.tool_format import ToolFormat
from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.data.parser import Findings
from rlcore.data.rows import CHAT_COLUMNS, INPUT_COLUMNS, INSTRUCTION, SYSTEM_COLUMNS, Row, as_chat, column, decoded

# Other trainers show these columns to the model, so a row is refused if one of them would be left out.
_PROMPT_PARTS = (INSTRUCTION, "input", "history", "image", "images")
_MESSAGE_PARTS = ("functions", "function_calls")  # fields of a message that only some templates show
_USUAL_KEY = str(DataConfig.prompt_key)


class Prompt(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    template_args: dict[str, Any]  # the row's own, and the tools if the template shows them


@dataclass
class PromptReader:
    """Builds a row's prompt, and checks that the model will see every part of it."""

    chat: ChatFormat
    config: DataConfig
    key: str  # the block's name in the recipe
    findings: Findings
    has_users_code: bool = False  # a reward or a workflow, which may read any column

    def __post_init__(self) -> None:
        self.tool_format = ToolFormat.of(self.chat)
        named = {value for name, value in asdict(self.config).items() if name.endswith("_key")}
        self._reserved = named | set(self.config.ignore_columns)  # columns to which the recipe gives another job
        self.prompt_key = self.config.prompt_key or _USUAL_KEY  # an agent's warm-up still has prompts
        self.has_usual_key = self.prompt_key == _USUAL_KEY
        chats = CHAT_COLUMNS if self.has_usual_key else ()  # else the recipe has chosen
        self._must_be_shown = (*_PROMPT_PARTS, *chats)

    def prompt_column(self, row: Row) -> str:
        name = self.prompt_key
        if name in row or not self.has_usual_key:
            return name
        return next((each for each in (INSTRUCTION, *CHAT_COLUMNS) if each in row), name)

    def chat_in(self, value: Any, name: str, where: str) -> list[Message] | None:
        """None if the column holds plain text."""
        if (messages := as_chat(value, name, where)) is not None and not self.chat.has_template:
            raise UserError(
                f"{where}: {name} is a chat, but no chat template applies; use plain text, or set model.chat_template "
                "and leave data.use_chat_template on"
            )
        return messages

    def messages(self, row: Row, where: str) -> tuple[list[Message], bool]:
        """The prompt column's messages, and whether it holds a chat as opposed to plain text."""
        name = self.prompt_column(row)
        value = column(row, name, f"{self.key}.prompt_key", where)
        if (messages := self.chat_in(value, name, where)) is not None:
            return messages, True
        if name != INSTRUCTION:
            return [{"role": "user", "content": value}], False
        inputs = [str(text) for each in INPUT_COLUMNS if (text := self._optional(row, each)) is not None]
        return [*self._history(row, where), {"role": "user", "content": "\n\n".join([value, *inputs])}], False

    def complete(
        self,
        messages: list[Message],
        row: Row,
        where: str,
        read_from: str | None,
        tools: Sequence[dict[str, Any]] = (),
        instructions: str = "",
        later: Sequence[Message] = (),
    ) -> Prompt:
        """Adds what the row's other columns, the recipe and a workflow contribute. A row's own tools replace `tools`.

        `later` are the turns that follow the prompt, if the row has any. `read_from` names a column whose messages are
        all among `messages` and `later`.
        """
        config = self.config
        if later and all(message["role"] == "system" for message in messages):
            raise UserError(f"{where}: the chat begins with the assistant's turn; it needs a user's message first")
        if not any(message["content"].strip() for message in messages if message["role"] != "system"):
            raise UserError(f"{where}: {self.prompt_column(row)} is empty")
        if messages[-1]["role"] == "assistant":
            raise UserError(f"{where}: the prompt ends with the assistant's reply; leave that turn out")
        if config.prompt_suffix:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + config.prompt_suffix}]
        messages = self._with_system(messages, row, where)
        self._check_no_column_is_lost([*messages, *later], row, where, read_from)
        own = self._json(row, "tools", list, where) or self._json(row, "functions", list, where, may_be_other=True)
        tools = list(map(_without_nulls, own)) or list(tools)
        args = self._json(row, "chat_template_kwargs", dict, where)
        if tools and self.tool_format.is_native:
            args["tools"] = tools
        try:
            explanation = self.tool_format.instructions(tools)
        except Exception as error:  # a loader's tools may hold anything
            raise not_renderable(where, error) from None
        return Prompt(with_instructions(messages, [instructions, explanation]), tools, args)

    def check_all_is_shown(self, prompt: Prompt, where: str, learned: Sequence[int] = ()) -> None:
        """Refuses a chat of which the template would silently drop a message or a call.

        Each part is replaced by a unique mark, which must then appear in the rendered text. `learned` are the indexes
        of the replies that are trained on. Chats with the same roles, calls and arguments are checked only once.
        """
        messages, _, args = prompt
        for name, message in product(_MESSAGE_PARTS, messages):
            if message.get(name) and name not in self.chat.template_text:
                raise UserError(
                    f"{where}: the chat template leaves out a message's {name}, so the model would not see it; put "
                    "tools into the column `tools`, and calls into a message's `tool_calls`"
                )
        shape = [(each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in messages]
        signature = hash(repr([shape, learned, {name: name == "tools" or value for name, value in args.items()}]))
        if signature in self.findings.shapes:
            return
        marked, parts = _marked(messages)
        try:
            contexts = {at: self.chat.render(marked[:at], **args) for at in learned or [len(marked)]}
            replies = {at: reply_text(self.chat, marked[: at + 1], contexts[at], args) for at in learned}
        except Exception as error:  # a template can raise anything
            raise not_renderable(where, error) from None
        shown, last = "".join(contexts.values()), max(contexts)
        for mark, (at, what) in parts.items():
            if at > last:  # nothing is learned from it, unless it is a reply under an unknown role
                with suppress(Exception):  # a template can raise anything
                    shown += self.chat.render(marked[: at + 1], **args)
                if messages[at]["role"] in ("system", "user", "assistant", "tool"):
                    continue
            # Templates may shorten the assistant's earlier turns. All else must stay in sight of every later reply.
            later = [text for place, text in contexts.items() if place > at and messages[at]["role"] != "assistant"]
            if not all(mark in text for text in later or [replies.get(at, shown)]):
                raise UserError(
                    f"{where}: the chat template leaves out {what}; change the row, or set another model.chat_template"
                )
        self.findings.shapes.add(signature)

    def _optional(self, row: Row, name: str) -> Any:
        """None if the column is empty, or if the recipe gives it another job."""
        if (value := row.get(name)) is None or name in self._reserved:
            return None
        is_empty = value != value or (isinstance(value, str | list) and not len(value))  # NaN differs from itself
        return None if is_empty or (isinstance(value, str) and value.isspace()) else value

    def _history(self, row: Row, where: str) -> list[Message]:
        """LLaMA-Factory's earlier turns, as pairs of a question and its reply."""
        pairs = self._optional(row, "history") or []
        pairs = decoded(pairs) if isinstance(pairs, str) else pairs
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError(f"{where}: history must be a list of [question, reply] pairs; {self._remedy('history')}")
        roles = ("user", "assistant")
        return [{"role": role, "content": str(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]

    def _check_no_column_is_lost(self, messages: list[Message], row: Row, where: str, read_from: str | None) -> None:
        for name in self._must_be_shown:
            if name not in row or (name == read_from and name in CHAT_COLUMNS):
                continue
            value = self._optional(row, name)
            if value is None or all(is_among(text, messages) for text in _texts_of(name, value)):
                continue
            text = (
                f"{where}: the model would not see the column {name!r}; move it to the prompt, or {self._remedy(name)}"
            )
            if not self.has_users_code:
                raise UserError(text)
            self.findings.warnings.setdefault(name, text)

    def _with_system(self, messages: list[Message], row: Row, where: str) -> list[Message]:
        for name in SYSTEM_COLUMNS:
            if (text := self._optional(row, name)) is None:
                continue
            if messages[0]["role"] != "system" and isinstance(text, str):
                messages = [{"role": "system", "content": text}, *messages]
            elif str(text).strip() not in messages[0]["content"] or not isinstance(text, str):
                raise UserError(
                    f"{where}: {name} must be text, and the prompt must not have another system message; correct the "
                    f"row, or {self._remedy(name)}"
                )
        if self.config.system_prompt is not None and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def _json(self, row: Row, name: str, kind: type, where: str, may_be_other: bool = False) -> Any:
        """A column's list or dict. Tables often hold it as JSON text, because its shape differs from row to row."""
        if not (value := self._optional(row, name)):
            return kind()
        value = decoded(value) if isinstance(value, str) else value
        items = value if isinstance(value, list) else []
        is_valid = isinstance(value, kind) and all(isinstance(each, dict) for each in items)
        if may_be_other:  # OpenAI's older name for tools is also an everyday word
            return items if is_valid and all("name" in each and "parameters" in each for each in items) else []
        if not is_valid:
            wanted = "a list of JSON schemas" if kind is list else "a dict"
            raise UserError(
                f"{where}: {name} goes to the chat template, and must be {wanted}; correct it, or {self._remedy(name)}"
            )
        return kind(value)

    def _remedy(self, name: str) -> str:
        block = "data" if self.key == "sft" else self.key  # the warm-up takes this setting from `data`
        return f"add {block}.ignore_columns=[{name}] if it is not meant for the model"


def is_among(text: str, messages: list[Message]) -> bool:
    """Whether a message contains the text, ignoring spaces and case, in which a data set's copies often differ."""
    if any(text in message["content"] for message in messages):
        return True
    wanted = "".join(text.casefold().split())
    return any(wanted in "".join(message["content"].casefold().split()) for message in messages)


def _texts_of(name: str, value: Any) -> list[str]:
    """The texts of a column that the model should see. The replies at the end of a chat are no part of a prompt."""
    if name in (*CHAT_COLUMNS, "history"):
        with suppress(UserError):
            if (chat := as_chat(value, name, "")) is not None:
                last = max((at for at, each in enumerate(chat) if each["role"] == "user"), default=-1)
                return [each["content"] for each in (chat if name == "history" else chat[: last + 1])]
        pairs = decoded(value) if isinstance(value, str) else value
        if isinstance(pairs, list) and all(isinstance(pair, list) for pair in pairs):
            return [str(text) for pair in pairs for text in pair]
    return [str(value)]


def has_question(messages: list[Message]) -> bool:
    """False for the task of a row without a prompt."""
    return any(message["role"] != "system" for message in messages)


def question_of(messages: list[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def not_renderable(where: str, error: Exception) -> UserError:
    return UserError(f"{where}: the text cannot be rendered: {first_line(error)}")


def _without_nulls(schema: Any) -> Any:
    """Removes the nulls that a table adds, which gives each tool the properties of all the others."""
    if isinstance(schema, dict):
        kept = (name for name, value in schema.items() if value is not None or name in ("default", "const"))
        return {name: _without_nulls(schema[name]) for name in kept}
    return list(map(_without_nulls, schema)) if isinstance(schema, list) else schema


def _marked(messages: list[Message]) -> tuple[list[Message], dict[str, tuple[int, str]]]:
    """The chat with a mark for each text and each call; and for each mark, its message and its name in an error."""
    marked, parts = [], dict[str, tuple[int, str]]()

    def mark(at: int, what: str) -> str:
        text = f"73910{len(parts):05d}"  # digits survive a template that changes the case
        parts[text] = at, f"{what} message {at + 1}, whose role is {messages[at]['role']!r}"
        return text

    for at, message in enumerate(messages):
        own, calls = dict(message), message.get("tool_calls", [])
        own["content"] = message["content"] and mark(at, "the text beside the call in" if calls else "the text of")
        names = [mark(at, f"tool call {number} of") for number in range(1, len(calls) + 1)]
        if calls:
            own["tool_calls"] = [
                call | {"function": {"name": name, "arguments": {}}} for call, name in zip(calls, names, strict=True)
            ]
        marked.append(own)
    return marked, parts
