"""Writing one rank's part of a checkpoint, at once or beside its other work."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import torch

from rlcore.core.roles import Role
from rlcore.formats.checkpoint import folder_of
from rlcore.formats.torch_dist_writer import DataFile, write_data_file
from rlcore.trainer.state import Blocks

Written = dict[Role, DataFile] | OSError


def write_state(folder: Path, state: Mapping[Role, Blocks], *, in_background: bool) -> Future[Written]:
    """In the background, it first copies all of its part to the CPU's memory; else one block at a time."""
    copies = {role: _copied(blocks) for role, blocks in state.items()}
    rank, result = torch.distributed.get_rank(), Future[Written]()

    def write() -> None:
        try:
            result.set_result({role: write_data_file(_made(role, folder), rank, own) for role, own in copies.items()})
        except OSError as error:  # the rank itself is well, and its peers must not lose it
            result.set_result(error)
        except Exception as error:
            result.set_exception(error)

    if in_background:
        copies = {role: iter(list(blocks)) for role, blocks in copies.items()}
        threading.Thread(target=write, daemon=True).start()
    else:
        write()
    return result


def _copied(blocks: Blocks) -> Blocks:
    return ((place, values.detach().to("cpu", copy=True)) for place, values in blocks)


def _made(role: Role, checkpoint: Path) -> Path:
    folder_of(role, checkpoint).mkdir(exist_ok=True)
    return folder_of(role, checkpoint)
