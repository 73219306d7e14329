"""What a run's checkpoints hold besides the ranks' tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rlcore.buffer.saved_groups import write_groups
from rlcore.cluster.worker import WorkerSetup
from rlcore.core.roles import Role
from rlcore.families.slice_map import SliceMap
from rlcore.formats.checkpoint import RECIPE_FILE, Checkpoint, folder_of, write_manifest
from rlcore.formats.lora_weights import describe_adapter
from rlcore.formats.torch_dist import DataFile, write_index
from rlcore.rollout.source import State
from rlcore.weights.saver import write_origin, write_small_files


@dataclass(frozen=True)
class CheckpointContents:
    """Implements `rlcore.checkpoints.saving.Contents`."""

    setup: WorkerSetup
    recipe_yaml: str
    fingerprints: dict[str, str]

    def roles_at(self, step: int) -> list[Role]:
        has_own_reference = 0 < self.setup.recipe.sft.steps <= step
        saved = ("policy", "critic", *["reference"] * has_own_reference)
        return [role for role in self.setup.sources if role in saved and self.setup.trains]

    def complete(self, folder: Path, progress: State, files: Mapping[Role, list[DataFile]]) -> None:
        checksums: dict[Path, str] = {}
        for role, own in files.items():
            source = self.setup.sources[role]
            slice_map = source.lora.slice_map if source.lora else SliceMap.of(source.architecture)
            write_index(folder_of(role, folder), own, slice_map)
            checksums |= {folder_of(role, folder) / file.name: file.sha256 for file in own}
        if "policy" in files:
            self._describe_policy(folder)
        (folder / RECIPE_FILE).write_text(self.recipe_yaml, encoding="utf-8")
        write_manifest(Checkpoint(folder, write_groups(progress, folder), self.fingerprints, sorted(files)), checksums)

    def _describe_policy(self, folder: Path) -> None:
        source, dtype, path = self.setup.source, self.setup.dtype, self.setup.recipe.model.path
        if source.lora:
            without_unused = replace(source, weights=replace(source.weights, unused={}))  # the base has them
            write_origin(
                without_unused, dtype, folder, **describe_adapter(source.lora, path, self.fingerprints["model.path"])
            )
        else:
            write_origin(source, dtype, folder)
        write_small_files(source, dtype, folder)
