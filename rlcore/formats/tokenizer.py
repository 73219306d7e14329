"""Loading a model's tokenizer so that text survives it, and a chat template that replaces the model's own."""

from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError, first_line
from rlcore.core.files import expanded, read_json, write_json
from rlcore.core.imports import heavy_imports
from rlcore.formats.hf_folder import code_files

_SAMPLE = "What is 12 + 3? It is Fifteen."
MAX_TEMPLATE_BYTES = 2**20


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """transformers builds a tokenizer by the class that tokenizer_config.json names, whatever tokenizer.json says.

    DeepSeek-R1-Distill-Llama names Llama 2's class for a byte-level tokenizer, which then loses every space. Where
    the named class damages text, tokenizer.json is therefore taken as it is.
    """
    with heavy_imports():
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if _damage(tokenizer) and (folder / "tokenizer.json").is_file():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        damage = _damage(tokenizer)
    except Exception as error:  # each tokenizer back end has its own
        problem = f"cannot load the tokenizer in {folder}: {first_line(error)}"
        if not trust_remote_code and _names_own_code(folder):
            problem += "; the model has code of its own, so if you trust it, add model.trust_remote_code=true"
        raise UserError(problem) from None
    if set(tokenizer.get_vocab().values()) <= set(tokenizer.all_special_ids):
        raise UserError(f"{folder} has no tokenizer files")  # without them, transformers makes an empty tokenizer
    if damage:
        raise UserError(f"the tokenizer in {folder} damages text: {damage}; check its files against the model's own")
    return tokenizer


def correct_tokenizer_class(folder: Path) -> None:
    """Relabels a byte-level tokenizer that claims to be Llama 2's, so that other programs load `folder` rightly."""
    settings_file, file = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (settings_file.is_file() and file.is_file()):
        return
    settings = read_json(settings_file)
    is_llamas = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llamas and (read_json(file).get("decoder") or {}).get("type") == "ByteLevel":
        write_json(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}, settings_file)


def _names_own_code(folder: Path) -> bool:
    try:
        return bool(code_files(folder))
    except UserError:  # a damaged config, which is then the likelier cause
        return False


def _damage(tokenizer: Any) -> str | None:
    """What encoding and decoding do to a plain sentence, if they change it."""
    # A toy model's vocabulary may lack some characters. That matters only if the data has them.
    known = "".join(each for each in _SAMPLE if each == " " or _is_a_token(tokenizer, each))
    text = " ".join(known.split())
    if " " not in text:  # it cannot spell two words
        return None
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return None if decoded.strip() == text else f"{text!r} is encoded and decoded to {decoded!r}"


def _is_a_token(tokenizer: Any, text: str) -> bool:
    return tokenizer.convert_tokens_to_ids(text) not in (None, tokenizer.unk_token_id)


def read_chat_template(setting: str) -> str:
    """The text of `model.chat_template`, which is a Jinja template or the file that holds one."""
    if _is_template(setting):
        return setting
    file = expanded(setting)
    try:
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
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
