"""Recording what could move while a run lasts: the commit of each model and data set from the Hub, and the date."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from rlcore.api.model_files import place_of
from rlcore.api.run_data import warm_up_block
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import evaluation_sets, training_sets
from rlcore.core.errors import blamed_on
from rlcore.core.roles import Role
from rlcore.formats import hf_folder
from rlcore.formats.hub import Repository, recorded_in
from rlcore.tasks.data.hub_sets import commit_of_data_set
from rlcore.tasks.data.sources import is_on_the_hub


def with_commits(recipe: Recipe, roles: Sequence[Role], run: Path | None = None) -> Recipe:
    """A copy with `run.commits` filled in. Those of the run in the folder `run`, and of its starting point, stay."""
    commits = list(recipe.run.commits)
    for folder in filter(None, [run, recipe.checkpoint.start_from]):
        names = {entry.rpartition("=")[0] for entry in commits}
        commits += [entry for entry in recorded_in(Path(folder)).commits if entry.rpartition("=")[0] not in names]
    for key, repository in _repositories(recipe, roles):
        if not repository.commit_in(commits):
            with blamed_on(key):
                commit = commit_of_data_set(repository) if repository.is_data_set else _commit_of_model(repository)
            commits += [repository.entry(commit)] if commit else []
    return replace(recipe, run=replace(recipe.run, commits=commits))


def with_date(recipe: Recipe, run: Path | None = None) -> Recipe:
    """A copy with `run.date` filled in. That of the run in the folder `run`, or of its starting point, stays."""
    folders = [Path(folder) for folder in (run, recipe.checkpoint.start_from) if folder]
    dates = [recipe.run.date, *(recorded_in(folder).date for folder in folders)]
    return replace(recipe, run=replace(recipe.run, date=next(filter(None, dates), date.today().isoformat())))


def _commit_of_model(repository: Repository) -> str:
    return hf_folder.fetch_config(repository.name, repository.revision).name  # the cache names a folder by its commit


def _repositories(recipe: Recipe, roles: Sequence[Role]) -> Iterator[tuple[str, Repository]]:
    for key, repository in (place_of(recipe, role) for role in roles):
        if hf_folder.is_hub_name(repository.name):
            yield key, repository
    blocks: dict[str, DataConfig] = {spec.key: spec.data for spec in [*training_sets(recipe), *evaluation_sets(recipe)]}
    if recipe.sft.steps:
        blocks["sft"] = warm_up_block(recipe)
    for key, block in blocks.items():
        if is_on_the_hub(block):
            yield f"{key}.path", Repository(str(block.path), block.revision, is_data_set=True)
