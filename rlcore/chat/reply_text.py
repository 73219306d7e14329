"""What a model must write, after a template's generation prompt, to give a certain reply.

Usually that is just the rest of the finished chat. But some templates rewrite earlier turns once a reply follows, some
strip a reply's thought, and some open a thought in the prompt that the finished chat does not show.
"""

import re
from os.path import commonprefix
from typing import Any

from rlcore.chat import thoughts
from rlcore.chat.dialect import PROBE_QUESTION
from rlcore.chat.format import ChatFormat, Message
from rlcore.chat.thoughts import CLOSE, OPEN, THOUGHT_FIELDS

_EMPTY_THOUGHT = rf"(?:{OPEN}\s*)?{CLOSE}\s*"


def prompt_before(chat: ChatFormat, messages: list[Message], args: dict[str, Any]) -> str:
    """The generation prompt for the last message.

    Nemotron's opens a thought with a line break, but its template writes a reply that does not think without one.
    """
    prompt = chat.render(messages[:-1], **args)
    if thoughts.opened_by(prompt) and chat.render_finished(messages, **args).startswith(prompt.rstrip() + CLOSE):
        return prompt.rstrip()
    return prompt


def reply_text(chat: ChatFormat, messages: list[Message], prompt: str, args: dict[str, Any]) -> str:
    """The last message's text, including the token that ends it. Raises ValueError if it cannot follow `prompt`."""
    reply, opened = messages[-1], chat.opened_thought(prompt)
    if thoughts.is_all_thought(reply["content"]):
        raise ValueError(f"a reply opens a thought, and has no {CLOSE} to end it")
    thought, answer = _split(reply)
    if thought and chat.dialect.thought_field and OPEN not in chat.template_text:  # GPT-OSS has a channel for it
        reply = answer | {chat.dialect.thought_field: "\n".join(thoughts.without_tags(thought))}

    def keeps_the_thought(text: str) -> bool:
        is_opened_once = (opened + text).count(OPEN) <= max(1, (thought + answer["content"]).count(OPEN))
        is_kept = all(piece in text for piece in thoughts.without_tags(thought + answer["content"]))
        return is_opened_once and not thoughts.is_all_thought(opened + text) and (is_kept or not thought)

    text = _rest(chat.render_finished([*messages[:-1], reply], **args), prompt)
    if text is None:
        text = _rest(chat.render_finished([PROBE_QUESTION, reply], **args), chat.render([PROBE_QUESTION], **args))
    if thoughts.has_stray_tags(content := messages[-1]["content"]):
        if text is None or content.strip() not in text or thoughts.is_open(prompt[-32:]):
            raise ValueError(
                f"a reply has a {CLOSE} that does not end a thought at its start, so the chat template would rewrite "
                "the reply; remove that tag"
            )
    elif text is None or not keeps_the_thought(text):
        text = _thought_after(prompt, opened, thought) + answer_text(chat, answer, args)
    return _ended(chat, text, reply)


def _split(reply: Message) -> tuple[str, Message]:
    """The thought between its tags, and the message without it."""
    thought, answer = thoughts.split_thought(reply["content"])
    field = next((reply[name] for name in THOUGHT_FIELDS if reply.get(name, "").strip()), None)
    if field and thoughts.without_tags(thought) not in ([], [field.strip()]):
        raise ValueError("a reply has one thought in its content, and another in a field of its own; keep only one")
    rest = {name: value for name, value in reply.items() if name not in THOUGHT_FIELDS}
    return thoughts.with_tags(field) if field else thought, rest | {"content": answer}


def _rest(finished: str, prompt: str) -> str | None:
    return finished.removeprefix(prompt) if finished.startswith(prompt) else None


def _thought_after(prompt: str, opened: str, thought: str) -> str:
    """The thought as it must follow the prompt, which may have opened it already."""
    if opened:
        return thoughts.continuation(opened, thought or thoughts.with_tags(""))
    if not thoughts.without_tags(thought):
        return ""
    if prompt.rstrip().endswith(CLOSE):
        raise ValueError("a reply has a thought, but the template's arguments switch thinking off")
    return thought if thought.lstrip().startswith(OPEN) else f"{OPEN}\n{thought}"


def answer_text(chat: ChatFormat, answer: Message, args: dict[str, Any]) -> str:
    """The template's text for a reply without a thought, including its calls."""
    prompt = chat.render([PROBE_QUESTION], **args)
    head = re.sub(rf"(?:{OPEN}\s*|{_EMPTY_THOUGHT})\Z", "", prompt)
    finished = chat.render_finished([PROBE_QUESTION, answer], **args)
    if not finished.startswith(head):  # the prompt begins the reply with words that the finished chat lacks
        head = commonprefix([prompt, finished])  # noqa: RUF071 (these are no paths)
        return finished.removeprefix(head).removeprefix(prompt.removeprefix(head))
    return re.sub(rf"\A\s*{_EMPTY_THOUGHT}", "", finished.removeprefix(head))


def _ended(chat: ChatFormat, text: str, reply: Message) -> str:
    """Cuts the text after the stop token that ends the reply, or adds one. Those that the reply quotes do not count."""
    content = re.sub(rf"(?:{chat.any_stop})(?:\s|{chat.any_stop})*\Z", "", reply["content"])
    quoted = len(re.findall(chat.any_stop, str([content, *map(reply.get, ("tool_calls", *THOUGHT_FIELDS))])))
    if stops := list(re.finditer(chat.any_stop, text))[quoted:]:
        return text[: stops[0].end()]
    end = chat.call_end if reply.get("tool_calls") else chat.turn_end
    if end is None:
        raise ValueError("the model has no EOS token with which a reply could end")
    return text + end
