"""Text to token ids and back, by the model's own tokenizer and chat template. Any thread may call any method."""

import copy
import inspect
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.chat import thoughts
from rlcore.chat.dialect import PROBE, PROBE_QUESTION, PROBE_TOOL, Dialect, Tool, probe_call, probe_result
from rlcore.chat.tokenizer import tokenizer_for
from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.core.files import read_json
from rlcore.core.trajectory import TokenIds
from rlcore.formats.tokenizer import load_tokenizer

Message = dict[str, Any]


class ChatFormat:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any] | None = None,
        template: str | None = None,
        trust_remote_code: bool = False,
        date: str | None = None,
    ) -> None:
        """`config` is the model's. `template` replaces the tokenizer's own, and writes `date` as today's date."""
        # A tokenizer cannot be pickled, so another process gets this call instead.
        self.folder, self.read_again = folder, partial(ChatFormat, folder, config, template, trust_remote_code, date)
        self._pretrained = load_tokenizer(folder, trust_remote_code)
        self.template, self._pretrained.chat_template = template, template or self._pretrained.chat_template
        self._tokenizer, self._date = tokenizer_for(self._pretrained), date
        bos, added = self._pretrained.bos_token_id, self._tokenizer.encode_with_special_tokens("a")
        self._bos = added[:1] if added[:1].tolist() == [bos] else added[:0]  # empty if the tokenizer adds none
        self.vocabulary: dict[str, int] = self._pretrained.get_vocab()
        self.vocab_size: int = max(self.vocabulary.values()) + 1
        self.has_template = self._pretrained.chat_template is not None
        today = datetime.fromisoformat(date) if date else datetime.now()
        self._args: dict[str, Any] = {"strftime_now": today.strftime}  # transformers' own reads the clock
        turn_end_ids = self._turn_end_ids()
        self.dialect = Dialect.of(self._probe)
        self.stop_ids = frozenset(self._declared_stop_ids(folder, config or {}) | turn_end_ids | self._call_end_ids())
        stops = {token: number for token, number in self.vocabulary.items() if number in self.stop_ids}
        self.any_stop = "|".join(map(re.escape, stops)) or "(?!)"  # a regular expression
        special = [token.content for token in self._pretrained.added_tokens_decoder.values() if token.special]
        self.special_token = re.compile("|".join(map(re.escape, special)) or "(?!)")
        closers = [token for token, number in stops.items() if number in turn_end_ids]
        # The tokens that end a plain reply and a reply with calls, for templates that write no stop token after one.
        self.turn_end: str | None = next(iter(closers), self._pretrained.eos_token or next(iter(stops), None))
        self.call_end = self._stop_before_results() or self.turn_end

    def for_set(self, config: DataConfig, key: str) -> "ChatFormat":
        """A copy that renders prompts with a data block's settings."""
        own = copy.copy(self)
        own.has_template = self.has_template and config.use_chat_template
        own._args = self._args | config.chat_template_args
        for name in config.chat_template_args:
            if not own.has_template or not re.search(rf"\b{re.escape(name)}\b", self.template_text):
                reason = "the chat template does not use it" if own.has_template else "no chat template applies"
                raise UserError(f"{key}.chat_template_args.{name} has no effect: {reason}")
        if config.chat_template_args:
            own.dialect = Dialect.of(own._probe)
        return own

    @property
    def template_text(self) -> str:
        return str(self._pretrained.chat_template)

    @cached_property
    def reserved_args(self) -> frozenset[str]:
        """Names that transformers reads itself or gives the template, so that they are no arguments of a template."""
        own = inspect.signature(self._pretrained.apply_chat_template).parameters
        return frozenset([*own, *self._pretrained.special_tokens_map, "messages", "conversations", "strftime_now"])

    def settings(self) -> object | None:
        """Everything that decides the text and ids of a chat, for a cache's key. None if that cannot be listed."""
        reads_date = "strftime_now" in self.template_text
        if (tokenizer := self._tokenizer.fingerprint()) is None or (reads_date and not self._date):
            return None
        args = {name: value for name, value in self._args.items() if not callable(value)}
        template = [self.has_template, self.template_text, args, self._date if reads_date else None]
        return [tokenizer, self._pretrained.special_tokens_map, sorted(self.stop_ids), self.turn_end, template]

    def opened_thought(self, prompt: str) -> str:
        """The think tag with which the template has begun the reply to a rendered prompt, or ""."""
        return thoughts.opened_by(prompt) if self.has_template else ""

    def render(self, messages: list[Message], /, **args: Any) -> str:
        """The text up to where the model's reply begins. Without a template, the messages are just joined."""
        return self.render_all([messages], **args)[0]

    def render_all(self, chats: list[list[Message]], /, **args: Any) -> list[str]:
        """Like `render` for each chat, but transformers prepares the template only once."""
        if not self.has_template:
            return ["\n\n".join(message["content"] for message in messages) for messages in chats]
        return self._apply(chats, args | {"add_generation_prompt": True})

    def render_finished(self, messages: list[Message], /, **args: Any) -> str:
        """A chat that ends with a reply."""
        if not self.has_template:
            return self.render(messages[:-1]) + str(messages[-1]["content"])
        return self._apply([messages], args)[0]

    def encode_part(self, text: str, *, split_special_tokens: bool = False) -> TokenIds:
        """Text in the middle of a sequence. At the start of one, some tokenizers would put a space before it."""
        encode = self._tokenizer.encode_literally if split_special_tokens else self._tokenizer.encode
        line, joined = encode("\n"), encode(f"\n{text}")
        return joined[len(line) :] if starts_with(joined, line) else encode(text)

    def independent_parts(self, text: str) -> list[str]:
        """Parts of the text that can be encoded one by one."""
        return self._tokenizer.independent_parts(text)

    def encode_reply(self, prompt: str, reply: str) -> tuple[TokenIds, TokenIds]:
        """The prompt's ids are those that generation would get, even where a token could span both texts."""
        prompt_ids, together = self.encode([prompt, prompt + reply])
        if starts_with(together, prompt_ids):
            return prompt_ids, together[len(prompt_ids) :]
        return prompt_ids, self._tokenizer.encode(reply)

    def encode_finished(self, messages: list[Message]) -> TokenIds:
        """The ids that transformers would give a classifier for this chat, or without a template for its text."""
        text = self.render_finished(messages)
        return self._tokenizer.encode(text) if self.has_template else self._tokenizer.encode_with_special_tokens(text)

    def encode(self, prompts: Sequence[str]) -> list[TokenIds]:
        """A template writes its own special tokens. Plain text gets the tokenizer's BOS, once, and never an EOS."""
        encoded = [self._tokenizer.encode(prompt) for prompt in prompts]
        if self.has_template:
            return encoded
        return [ids if starts_with(ids, self._bos) else np.concatenate([self._bos, ids]) for ids in encoded]

    def decode(self, ids: TokenIds) -> str:
        """Special tokens stay: a reward may look for tags that are such tokens."""
        return self._tokenizer.decode(ids)

    def _apply(self, chats: list[list[Message]], args: dict[str, Any]) -> list[str]:
        """Renders rows' or episodes' chats, with their messages and tools in the form that the template expects."""
        args = self._args | args
        if args.get("tools"):
            args["tools"] = self.dialect.tools(args["tools"])
        if not all(chats):  # transformers refuses a single empty chat, but not one in a list
            raise ValueError("the chat has no messages")
        chats = list(map(self.dialect.messages, chats))
        return list(self._pretrained.apply_chat_template(chats, tokenize=False, **args))

    def _probe(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """The template's text for messages exactly as they are given, or "" if it does not take them."""
        try:
            return str(self._pretrained.apply_chat_template(messages, tokenize=False, **self._args | {"tools": tools}))
        except Exception:  # a template can raise anything
            return ""

    def _call_end_ids(self) -> set[int]:
        """If the template allows only one call in a turn, the special token that ends it, like GPT-OSS's <|call|>."""
        message = probe_call()
        message["tool_calls"] *= 2
        calls = self._probe(self.dialect.messages([PROBE_QUESTION, message]), [PROBE_TOOL]).partition(PROBE)[2].rstrip()
        if PROBE in calls:
            return set()
        added = self._pretrained.added_tokens_decoder
        return {number for number, token in added.items() if token.special and calls.endswith(token.content)}

    def _stop_before_results(self) -> str | None:
        """GLM ends a turn with the token that opens the next one, which after a call is <|observation|>."""
        chat = self.dialect.messages([PROBE_QUESTION, probe_call(), probe_result()])
        called, answered = self._probe(chat[:-1], [PROBE_TOOL]), self._probe(chat, [PROBE_TOOL])
        found = (
            re.match(self.any_stop, answered.removeprefix(called)) if called and answered.startswith(called) else None
        )
        return found[0] if found else None

    def _declared_stop_ids(self, folder: Path, config: dict[str, Any]) -> set[int]:
        declared, file = [self._pretrained.eos_token_id], folder / "generation_config.json"
        for values in (config, read_json(file) if file.exists() else {}):
            value = values.get("eos_token_id")
            declared += value if isinstance(value, list) else [value]
        return {token for token in declared if token is not None}

    def _turn_end_ids(self) -> set[int]:
        """The special token with which the template closes the model's turn. Configs often forget it."""
        if not self.has_template:
            return set()
        turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "rlcore-reply"}]
        try:
            text = self._pretrained.apply_chat_template(turns, tokenize=False)
        except Exception as error:  # a template can raise anything
            whose = "model.chat_template" if self.template else "its chat template"
            raise UserError(
                f"{whose} fails on a simple chat of one question and one reply: {first_line(error)}"
            ) from None
        after_reply = text.partition("rlcore-reply")[2].lstrip()
        added = self._pretrained.added_tokens_decoder
        return {number for number, token in added.items() if token.special and after_reply.startswith(token.content)}


def starts_with(ids: TokenIds, start: TokenIds) -> bool:
    return ids[: len(start)].tobytes() == start.tobytes()
