"""Text to token ids and back, by the model's own tokenizer and chat template."""

import copy
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.chat.dialect import PROBE, PROBE_QUESTION, PROBE_TOOL, Dialect, Tool, probe_call, probe_result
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
        """`config` is the model's, and `template` replaces the tokenizer's own. To the template, today is `date`."""
        self._tokenizer = load_tokenizer(folder, trust_remote_code)
        self.template, self._tokenizer.chat_template = template, template or self._tokenizer.chat_template
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.vocab_size: int = max(self.vocabulary.values()) + 1
        self.has_template = self._tokenizer.chat_template is not None
        today = datetime.fromisoformat(date) if date else datetime.now()
        self._args: dict[str, Any] = {"strftime_now": today.strftime}  # transformers' own reads the clock
        turn_end_ids = self._turn_end_ids()
        self.dialect = Dialect.of(self._probe)
        self.stop_ids = frozenset(self._declared_stop_ids(folder, config or {}) | turn_end_ids | self._call_end_ids())
        stops = {token: number for token, number in self.vocabulary.items() if number in self.stop_ids}
        self.any_stop = "|".join(map(re.escape, stops)) or "(?!)"
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self.special_token = re.compile("|".join(map(re.escape, special)) or "(?!)")
        closers = [token for token, number in stops.items() if number in turn_end_ids]
        # These end a reply, and a reply with calls, where the template writes no stop token after it.
        self.turn_end: str | None = next(iter(closers), self._tokenizer.eos_token or next(iter(stops), None))
        self.call_end = self._stop_before_results() or self.turn_end

    def for_set(self, config: DataConfig, key: str) -> "ChatFormat":
        """As a data block wants its prompts rendered."""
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
        return str(self._tokenizer.chat_template)

    def render(self, messages: list[Message], /, **args: Any) -> str:
        """The text up to where the model's reply begins. Without a template, the messages are just joined."""
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        return self._apply(messages, args | {"add_generation_prompt": True})

    def render_finished(self, messages: list[Message], /, **args: Any) -> str:
        """A chat that ends with a reply."""
        if not self.has_template:
            return self.render(messages[:-1]) + str(messages[-1]["content"])
        return self._apply(messages, args)

    def encode_part(self, text: str, **options: bool) -> TokenIds:
        """Text in the middle of a sequence. Alone, some tokenizers would put a space before it."""
        line, joined, alone = self._tokenizer(
            ["\n", f"\n{text}", text], add_special_tokens=False, verbose=False, **options
        )["input_ids"]
        return np.array(joined[len(line) :] if joined[: len(line)] == line else alone, np.int32)

    def encode_reply(self, prompt: str, reply: str) -> tuple[TokenIds, TokenIds]:
        """The prompt's ids are those that generation would get, even where a token could span both texts."""
        prompt_ids, together = self.encode([prompt, prompt + reply])
        if np.array_equal(together[: len(prompt_ids)], prompt_ids):
            return prompt_ids, together[len(prompt_ids) :]
        return prompt_ids, np.array(self._tokenizer(reply, add_special_tokens=False)["input_ids"], np.int32)

    def encode_finished(self, messages: list[Message]) -> TokenIds:
        """As transformers gives a chat, or else plain text, to a classifier."""
        encoded = self._tokenizer(
            self.render_finished(messages), add_special_tokens=not self.has_template, verbose=False
        )
        return np.array(encoded["input_ids"], np.int32)

    def encode(self, prompts: Sequence[str]) -> list[TokenIds]:
        """A template writes its own special tokens. Plain text gets the tokenizer's BOS, once, and never an EOS."""
        if not prompts:
            return []
        encoded = self._tokenizer(list(prompts), add_special_tokens=False, verbose=False)["input_ids"]
        bos = [self._tokenizer.bos_token_id]
        if not self.has_template and self._tokenizer("a")["input_ids"][:1] == bos:
            encoded = [ids if ids[:1] == bos else bos + ids for ids in encoded]
        return [np.array(ids, np.int32) for ids in encoded]

    def decode(self, ids: TokenIds) -> str:
        """Special tokens stay: a reward may look for tags that are such tokens."""
        return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _apply(self, messages: list[Message], args: dict[str, Any]) -> str:
        """Every chat goes through here, whether it comes from a row or from an episode."""
        args = self._args | args
        if args.get("tools"):
            args["tools"] = self.dialect.tools(args["tools"])
        return str(self._tokenizer.apply_chat_template(self.dialect.messages(messages), tokenize=False, **args))

    def _probe(self, messages: list[Message], tools: list[Tool] | None) -> str:
        """The template's text for messages exactly as they are given, or "" if it does not take them."""
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._args | {"tools": tools}))
        except Exception:  # a template can raise anything
            return ""

    def _call_end_ids(self) -> set[int]:
        """The special token that ends a turn of one call, where a turn can have no second: GPT-OSS's <|call|>."""
        message = probe_call()
        message["tool_calls"] *= 2
        calls = self._probe(self.dialect.messages([PROBE_QUESTION, message]), [PROBE_TOOL]).partition(PROBE)[2].rstrip()
        if PROBE in calls:
            return set()
        added = self._tokenizer.added_tokens_decoder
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
        declared, file = [self._tokenizer.eos_token_id], folder / "generation_config.json"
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
            text = self._tokenizer.apply_chat_template(turns, tokenize=False)
        except Exception as error:  # a template can raise anything
            whose = "model.chat_template" if self.template else "its chat template"
            raise UserError(f"{whose} fails on a plain exchange: {first_line(error)}") from None
        after_reply = text.partition("rlcore-reply")[2].lstrip()
        added = self._tokenizer.added_tokens_decoder
        return {number for number, token in added.items() if token.special and after_reply.startswith(token.content)}
