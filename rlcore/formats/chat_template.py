"""`model.chat_template`: a Jinja template, or the file that holds one."""

from rlcore.core.errors import UserError
from rlcore.core.files import expanded

MAX_BYTES = 2**20


def read_chat_template(setting: str) -> str:
    """The template's text, which is itself a valid setting."""
    if _is_template(setting):
        return setting
    file = expanded(setting)
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"model.chat_template: {file} is larger than 1 MiB, so it is not a template")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"model.chat_template is not a Jinja template, nor a file: {error.strerror}: {file}") from None
    except UnicodeDecodeError:
        raise UserError(f"model.chat_template: {file} is not UTF-8 text; save it as UTF-8") from None
    if file.suffix == ".json" or not _is_template(text):
        raise UserError(f"model.chat_template: {file} must hold a Jinja template, and nothing else")
    return text


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text
