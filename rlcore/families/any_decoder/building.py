"""From a config.json to transformers' module, without reading or initialising any weight."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rlcore.core.errors import first_line

_GROUPED_ALIGNMENT = 8  # elements; PyTorch's grouped product takes only rows that are multiples of 16 bytes


class Unsupported(Exception):
    """Why a model cannot be trained as transformers' module. It continues a sentence about that model."""


@contextmanager
def refused_if_failing(attempt: str) -> Iterator[None]:
    """A model's own code can raise anything."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"{attempt}: {described(error)}") from error


def described(error: Exception) -> str:
    cause = error.__cause__ or error  # a config's validator wraps the error that names the field
    return f"{type(cause).__name__}: {first_line(cause)}"


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice on modules that the user did not build, and without using the global generator."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(verbosity)


def parse_config(text: str) -> Any:
    """Only from a file does transformers apply all of its rules for older configs."""
    from transformers import AutoConfig

    with TemporaryDirectory(prefix="rlcore-config-") as folder, quietly():
        Path(folder, "config.json").write_text(text)
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def language_model_of(config: Any) -> tuple[Any, Any]:
    """The class of the causal language model, and its config. Of a multimodal model, those of the text model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as classes

    text = getattr(config, "text_config", None) or config
    if type(config) in classes and (text is config or classes[type(config)].config_class is type(text)):
        return classes[type(config)], text
    if type(text) in classes:
        text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)  # the head is the outer model's
        return classes[type(text)], text
    of_what = "it" if text is config else f"its text model, {text.model_type}"
    raise Unsupported(f"transformers has no causal language model for {of_what}")


def multimodal_class(config: Any) -> Any:
    """The class that holds a text model beside its other parts, or None."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    for classes in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    return None


def build(kind: Any, config: Any, attention: str, dtype: torch.dtype, device: str) -> Any:
    """On the CPU, the parameters are memory that nothing has touched, and only the buffers have values.

    The module stays in eval mode, also in training: the engine samples without dropout.
    """
    from transformers.initialization import no_init_weights

    with quietly(), no_init_weights(), torch.device(device):
        module = kind._from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=attention)
    with quietly():
        module.tie_weights()
        experts = [each for name, each in module.named_parameters() if each.ndim == 3 and "expert" in name]
        if any(size % _GROUPED_ALIGNMENT for weight in experts for size in weight.shape[1:]):
            module.set_experts_implementation("eager")
    return module.eval()


def hold_in_float32(owner: torch.nn.Module, name: str, device: torch.device) -> None:
    """Replaces an untrained tensor with a frozen parameter, which is saved, synced and offloaded with the weights.

    A router's bias is used in fp32. Any other, such as a table of positions, is read in the dtype that it had.
    """
    old = getattr(owner, name)
    delattr(owner, name)
    held = torch.nn.Parameter(torch.empty(old.shape, dtype=torch.float32, device=device), requires_grad=False)
    owner.register_parameter(name, held)
    if "bias" not in name and (dtype := old.dtype) != torch.float32:
        read = property(lambda module: module._parameters[name].to(dtype))
        owner.__class__ = type(type(owner).__name__, (type(owner),), {name: read})


def body_of(module: Any) -> tuple[str, Any]:
    """The language model without its head, and its name there."""
    embedding = module.get_input_embeddings()
    for name, child in module.named_children():
        if child is not embedding and any(each is embedding for each in child.modules()):
            return name, child
    raise Unsupported("its module has no decoder apart from its head")


def layers_of(module: Any) -> list[Any]:
    """The decoder's layers are the list of modules that holds the most weights."""
    lists = [each for each in module.modules() if isinstance(each, torch.nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=[]))


def stored_buffers(module: Any) -> dict[str, torch.Tensor]:
    """Those that a checkpoint holds, such as the bias of a router."""
    stored = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in stored}
