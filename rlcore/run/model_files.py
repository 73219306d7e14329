"""Reading and checking the configs and tokenizers of a run's models. Their weights are fetched last."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlcore.chat.format import ChatFormat
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import ModelConfig, TeacherConfig
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import expanded, read_json
from rlcore.core.roles import ROLES, Role, kind_of, spec_of
from rlcore.families.architecture import Architecture
from rlcore.families.hf_config import overridden
from rlcore.families.lora import Lora, lora_for
from rlcore.families.registry import is_classifier, read_architecture, read_scalar_architecture
from rlcore.formats import checkpoint, hf_folder
from rlcore.formats.hub import Repository
from rlcore.formats.peft_adapter import base_of, with_peft_adapter
from rlcore.formats.pretrained import Pretrained, open_weights
from rlcore.monitor.console import advise, warn
from rlcore.run.tokenizers import first_difference, foreign_turn_end


@dataclass(frozen=True)
class ModelFiles:
    """All that is known of a model before its weights are fetched."""

    key: str  # in the recipe
    path: str
    commit: str | None  # if the path is a name on the Hub
    config: dict[str, Any]
    architecture: Architecture
    chat: ChatFormat
    lora: Lora | None
    usable_vocab: int  # as in `Pretrained`
    adapter: Path | None = None  # a PEFT adapter that the recipe names; `path` is then its base

    def with_weights(self) -> Pretrained:
        model, chat = self.architecture, self.chat
        with _blamed_on_model(self.key):
            folder = hf_folder.fetch(self.path, self.commit, weights=True)
            weights = open_weights(folder, model)
            if self.adapter:
                weights = with_peft_adapter(weights, Repository(self.path, self.commit), self.adapter, model)
        return Pretrained(
            folder, self.config, model, weights, self.usable_vocab, chat.stop_ids, chat.template, self.lora
        )


def read_models(recipe: Recipe, roles: Sequence[Role]) -> dict[Role, ModelFiles]:
    """A role without a block of its own in the recipe, such as the reference, has the policy's files."""
    models = {role: _read(recipe, role) for role in roles if role == "policy" or spec_of(role).block}
    for role, model in models.items():
        if role != "policy" and spec_of(role).reads_batches:
            _check_same_tokens(spec_of(role).description, model, models["policy"])
        if kind_of(role) == "teacher":
            models[role] = _as_teacher_of(models["policy"], model)
    return {role: models.get(role, models["policy"]) for role in roles}


def architectures_of(models: dict[Role, ModelFiles]) -> dict[Role, Architecture]:
    return {role: model.architecture for role, model in models.items()}


def verify_starting_checkpoints(models: Iterable[ModelFiles], hash_files: checkpoint.Hasher) -> None:
    """Of the models that are a run's checkpoint, and so have checksums."""
    for path, key in {model.path: model.key for model in models}.items():
        if _is_checkpoint(path):
            with blamed_on(key):
                checkpoint.open_checkpoint(Path(path), hash_files)


def keep_starting_checkpoints(models: dict[Role, ModelFiles]) -> None:
    """Each resume needs the starting models. If one is another run's checkpoint, that run must not delete it."""
    for model in models.values():
        folder = Path(model.path).resolve()
        if _is_checkpoint(model.path) and folder.parent.name == checkpoint.FOLDER:
            try:
                (folder / checkpoint.KEEP_FILE).touch()
            except OSError as error:
                warn(
                    f"{model.key}={model.path} cannot be marked as in use ({error.strerror}), so the run that wrote "
                    "it may delete it; copy it elsewhere to be safe"
                )


def read_config(folder: Path, overrides: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """A model's config, and its name in messages."""
    file = folder / "config.json"
    return overridden(read_json(file), overrides), f"{file} with model.config_overrides" if overrides else str(file)


def read_architectures(recipe: Recipe, roles: Sequence[Role]) -> dict[Role, Architecture]:
    """Fetches nothing but config.json."""
    architectures = {}
    for role in roles:
        key, place = place_of(recipe, role)
        with _blamed_on_model(key):
            folder = hf_folder.fetch_config(place.name, place.pinned(recipe.run.commits))
            _, architectures[role] = _config_and_architecture(recipe, role, folder)
    return architectures


def place_of(recipe: Recipe, role: Role) -> tuple[str, Repository]:
    """The key of a model's path, and where its config, tokenizer and weights are. For an adapter, that is its base."""
    key, named = _named_in_recipe(recipe, role)
    with blamed_on(key):
        return key, base_of(named.name) or named


def _named_in_recipe(recipe: Recipe, role: Role) -> tuple[str, Repository]:
    if (side := recipe.side_models.get(role)) and side.config.path:
        return f"{side.key}.path", Repository(side.config.path, side.config.revision)
    return "model.path", Repository(recipe.model.path, recipe.model.revision)


def settings_for(recipe: Recipe, role: Role) -> ModelConfig:
    """The block `model`, with only what applies to that role's model."""
    model, side = recipe.model, recipe.side_models.get(role)
    if side and isinstance(own := side.config, TeacherConfig):
        return replace(
            model, implementation=own.implementation, config_overrides=own.config_overrides, chat_template=None
        )
    overrides = model.config_overrides if _named_in_recipe(recipe, role)[1].name == model.path else {}
    template = model.chat_template if spec_of(role).reads_batches else None
    return replace(model, config_overrides=overrides, chat_template=template)


def _config_and_architecture(recipe: Recipe, role: Role, folder: Path) -> tuple[dict[str, Any], Architecture]:
    model, path = settings_for(recipe, role), _named_in_recipe(recipe, role)[1].name
    config, where = read_config(folder, model.config_overrides)
    is_scalar = spec_of(role).head == "scalar"
    if is_scalar and not spec_of(role).optimizer and not is_classifier(config):  # a new head would never be trained
        raise UserError(f"{path} is not a sequence classifier, so it has no head that gives a score")
    return config, (read_scalar_architecture if is_scalar else read_architecture)(config, where, model)


def _read(recipe: Recipe, role: Role) -> ModelFiles:
    model, (key, place) = settings_for(recipe, role), place_of(recipe, role)
    with _blamed_on_model(key):
        folder = hf_folder.fetch(
            place.name, place.pinned(recipe.run.commits), weights=False, code=model.trust_remote_code
        )
        config, architecture = _config_and_architecture(recipe, role, folder)
        template = model.chat_template
        read_chat = partial(ChatFormat, config=config, trust_remote_code=model.trust_remote_code, date=recipe.run.date)
        chat, named = read_chat(folder, template=template), _named_in_recipe(recipe, role)[1]
        adapter = None if named == place else expanded(named.name)
        if adapter and (adapter / "tokenizer_config.json").is_file():  # trainers save theirs beside it
            if (own := read_chat(adapter, template=template)).vocabulary != chat.vocabulary:
                raise UserError(f"{adapter} has other tokens than its base, {place.name}; merge it with PEFT first")
            if own.has_template and own.template_text != chat.template_text:
                chat = read_chat(folder, template=own.template_text)
    lora = lora_for(model.lora, architecture) if role == "policy" else None
    commit = folder.name if hf_folder.is_hub_name(place.name) else None
    return ModelFiles(
        key, place.name, commit, config, architecture, chat, lora, min(architecture.vocab, chat.vocab_size), adapter
    )


def _is_checkpoint(path: str) -> bool:
    return Path(path, checkpoint.MANIFEST_FILE).is_file()


def _check_same_tokens(description: str, model: ModelFiles, policy: ModelFiles) -> None:
    if difference := first_difference(policy.chat, policy.usable_vocab, model.chat, model.architecture.vocab):
        raise UserError(
            f"{model.key}={model.adapter or model.path} has another tokenizer than the policy, but must read the "
            f"policy's token ids: {difference} in {description}; use a model with the same tokenizer"
        )


def _as_teacher_of(policy: ModelFiles, teacher: ModelFiles) -> ModelFiles:
    """Its softmax is over the policy's tokens, so that the policy can reach a KL of 0."""
    if token := foreign_turn_end(policy.chat, teacher.chat):
        has_template = teacher.chat.has_template
        remedy = (
            "give the policy the teacher's template with model.chat_template" if has_template else "use a chat model"
        )
        advise(
            f"{teacher.key}={teacher.path} ends its replies with {token}, which does not end the policy's, so the "
            f"policy may learn never to stop; {remedy}"
        )
    return replace(teacher, usable_vocab=policy.usable_vocab)


@contextmanager
def _blamed_on_model(key: str) -> Iterator[None]:
    """The code that reads a model gives advice on the keys of `model`. A teacher has two of those in its own block."""
    try:
        with blamed_on(key):
            yield
    except UserError as error:
        block = key.removesuffix(".path")
        if block.rpartition(".")[2] == ROLES["teacher"].block:
            error.args = (re.sub(r"\bmodel(?=\.(implementation|config_overrides))", block, str(error)),)
        raise
