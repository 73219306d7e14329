"""Reading and checking the configs and tokenizers of a run's models. Their weights are fetched last."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.roles import Role
from rlcore.families import hf_folder
from rlcore.families.architecture import Architecture
from rlcore.families.pretrained import Pretrained
from rlcore.families.registry import read_architecture
from rlcore.families.scalar import is_classifier, read_scalar_architecture
from rlcore.tasks.chat import ChatFormat


@dataclass(frozen=True)
class ModelFiles:
    key: str  # in the recipe
    path: str
    architecture: Architecture
    chat: ChatFormat

    @property
    def usable_vocab(self) -> int:
        return min(self.architecture.vocab, self.chat.vocab_size)

    def with_weights(self) -> Pretrained:
        with blamed_on(self.key):
            folder = hf_folder.fetch(self.path, weights=True)
            files = hf_folder.locate_tensors(folder, self.architecture)
        return Pretrained(folder, self.architecture, files, self.usable_vocab, self.chat.stop_ids)


def read_models(recipe: Recipe, roles: Sequence[Role]) -> dict[Role, ModelFiles]:
    models: dict[Role, ModelFiles] = {role: _read(recipe, role) for role in roles if role != "reference"}
    if "critic" in models:
        _check_same_tokens(models["critic"], models["policy"])
    return {role: models.get(role, models["policy"]) for role in roles}


def _read(recipe: Recipe, role: Role) -> ModelFiles:
    side = recipe.side_models.get(role)
    key, path = (
        (f"{side.key}.path", side.config.path) if side and side.config.path else ("model.path", recipe.model.path)
    )
    with blamed_on(key):
        folder = hf_folder.fetch(path, weights=False)
        file = folder / "config.json"
        config = hf_folder.read_json(file)
        if role == "reward" and not is_classifier(config):
            raise UserError(f"{path} is not a sequence classifier, so it has no head that gives a score")
        read = read_scalar_architecture if side else read_architecture
        return ModelFiles(key, path, read(config, str(file), recipe.model.ignore_config_fields), ChatFormat(folder))


def _check_same_tokens(critic: ModelFiles, policy: ModelFiles) -> None:
    """The critic reads the policy's token ids. It may have more tokens, as a classifier's padding often is."""
    for token, number in sorted(policy.chat.vocabulary.items(), key=lambda entry: entry[1]):
        theirs = critic.chat.vocabulary.get(token)
        if number < policy.usable_vocab and (theirs != number or number >= critic.architecture.vocab):
            there = f"is {theirs}" if theirs not in (None, number) else "does not exist"
            raise UserError(
                f"critic.path={critic.path} has another tokenizer than the policy, whose ids it must read: "
                f"{token!r} is token {number} of the policy, and {there} in the critic; use a model with the same one"
            )
