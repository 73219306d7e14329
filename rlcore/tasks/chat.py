"""Text to token ids and back, by the model's own tokenizer and chat template."""

import copy
import re
from collections.abc import Sequence
from datetime import datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.core.files import read_json
from rlcore.core.imports import heavy_imports
from rlcore.core.trajectory import TokenIds

Message = dict[str, Any]


def opened_thought(prompt: str) -> str:
    """The think tag with which a template has begun the reply, if it has."""
    return found[0] if (found := re.search(r"<think>\s*\Z", prompt[-32:])) else ""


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
        with heavy_imports():
            from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # each tokenizer back end has its own
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"the tokenizer in {folder} has code of its own; if you trust it, add model.trust_remote_code=true"
                ) from None
            raise UserError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
        self.template, self._tokenizer.chat_template = template, template or self._tokenizer.chat_template
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        ids = set(self.vocabulary.values())
        if ids <= set(self._tokenizer.all_special_ids):  # without its files, transformers makes an empty tokenizer
            raise UserError(f"{folder} has no tokenizer files")
        self.vocab_size: int = max(ids) + 1
        self.has_template = self._tokenizer.chat_template is not None
        today = datetime.fromisoformat(date) if date else datetime.now()
        self._args: dict[str, Any] = {"strftime_now": today.strftime}  # transformers' own reads the clock
        turn_end_ids = self._turn_end_ids()
        self.stop_ids = frozenset(self._declared_stop_ids(folder, config or {}) | turn_end_ids)
        stops = {token: number for token, number in self.vocabulary.items() if number in self.stop_ids}
        self.any_stop = "|".join(map(re.escape, stops)) or "(?!)"
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self.special_token = re.compile("|".join(map(re.escape, special)) or "(?!)")
        closers = [token for token, number in stops.items() if number in turn_end_ids]
        self._turn_end: str | None = next(iter(closers), self._tokenizer.eos_token or next(iter(stops), None))

    def for_set(self, config: DataConfig, key: str) -> "ChatFormat":
        """As a data block wants its prompts rendered."""
        own = copy.copy(self)
        own.has_template = self.has_template and config.use_chat_template
        own._args = self._args | config.chat_template_args
        for name in config.chat_template_args:
            if not own.has_template or not re.search(rf"\b{re.escape(name)}\b", self.template_text):
                reason = "the chat template does not use it" if own.has_template else "no chat template applies"
                raise UserError(f"{key}.chat_template_args.{name} has no effect: {reason}")
        return own

    @property
    def template_text(self) -> str:
        return str(self._tokenizer.chat_template)

    def render(self, messages: list[Message], /, **args: Any) -> str:
        """The text up to where the model's reply begins. Without a template, the messages are just joined."""
        if not self.has_template:
            return "\n\n".join(message["content"] for message in messages)
        args = self._args | args
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **args))

    def render_finished(self, messages: list[Message], /, **args: Any) -> str:
        """A chat that ends with a reply."""
        if not self.has_template:
            return self.render(messages[:-1]) + str(messages[-1]["content"])
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._args | args))

    def encode_part(self, text: str, **options: bool) -> TokenIds:
        """Text in the middle of a sequence. Alone, some tokenizers would put a space before it."""
        line, joined, alone = self._tokenizer(
            ["\n", f"\n{text}", text], add_special_tokens=False, verbose=False, **options
        )["input_ids"]
        return np.array(joined[len(line) :] if joined[: len(line)] == line else alone, np.int32)

    def reply_text(self, messages: list[Message], prompt: str) -> str:
        """What the model must write after `prompt` to give the last message, up to and with the token that ends it."""
        finished = self.render_finished(messages)
        if finished.startswith(prompt):
            text = finished.removeprefix(prompt)
        else:  # the prompt opens the reply, with a think tag for example, in a way that the finished chat does not show
            opening = prompt[len(commonprefix([prompt, finished])) :]  # noqa: RUF071 (these are no paths)
            text = messages[-1]["content"].removeprefix(opening)
        # A reply may quote stop tokens. The first one after those ends it, whatever the template writes next.
        content = re.sub(rf"(?:{self.any_stop})(?:\s|{self.any_stop})*\Z", "", messages[-1]["content"])
        quoted = len(re.findall(self.any_stop, content))
        if stops := list(re.finditer(self.any_stop, text))[quoted:]:
            return text[: stops[0].end()]
        if self._turn_end is None:
            raise UserError("the model has no EOS token with which a reply could end")
        return text + self._turn_end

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
