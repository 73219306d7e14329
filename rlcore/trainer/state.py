"""What a checkpoint holds of one model on one rank, as views into the model and its optimizer.

Writing one rank's part of a checkpoint, at once or beside its other work.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.core.roles import Role
from rlcore.formats.checkpoint import folder_of
from rlcore.formats.torch_dist import DataFile, Place, StoredTensors, write_data_file
from rlcore.models.sharding import is_sharded
from rlcore.trainer.adam import MASTER, MOMENTS
from rlcore.trainer.optimizer import Optimizer
from rlcore.weights.shards import FlatRange, Shard

StateTensors = Iterator[tuple[Place, Tensor]]
Shards = Mapping[Tensor, list[Shard]]  # by parameter
Readable = Callable[[Tensor], Tensor]  # finds the values of an offloaded tensor

_STEP = Place("optimizer.step", (), (range(1),), (1,))


def frozen_state(shards: Shards, weights: Sequence[FlatRange], readable: Readable) -> StateTensors:
    """This rank's part of weights that have no optimizer. Of a sharded parameter, each DP rank has another range."""
    for parameter, start, values in weights:
        for shard in shards[parameter]:
            if not any(shard.replica[:2] if is_sharded(parameter) else shard.replica):
                yield from shard.blocks(readable(values), start)


def trained_state(shards: Shards, optimizer: Optimizer, readable: Readable) -> StateTensors:
    """This rank's part of the trained weights and their state. The DP ranks share the work as they share the state."""
    for (parameter, start, weights), state in optimizer.shards():
        for shard in (shard for shard in shards[parameter] if not any(shard.replica[:2])):
            yield from shard.blocks(readable(weights), start)
            for name in (*MOMENTS, MASTER) if MASTER in state else MOMENTS:
                values = readable(state[name]) if name in state else torch.zeros(len(weights))  # before the first step
                yield from ((_of_state(name, place), block) for place, block in shard.blocks(values, start))
    if torch.distributed.get_rank() == 0:
        yield _STEP, torch.tensor([optimizer.step_count])


class StateLoader:
    def __init__(self, folder: Path, shards: Shards) -> None:
        self._stored, self._shards = StoredTensors(folder), shards
        self._read = self._stored.reader()

    @torch.no_grad()
    def load_weights(self, weights: Sequence[FlatRange]) -> None:
        for parameter, start, values in weights:
            source = self._most_exact if values.dtype == torch.float32 else lambda same: same
            self._fill(parameter, values, start, source)

    @torch.no_grad()
    def load_optimizer(self, optimizer: Optimizer) -> None:
        optimizer.begin_at(int(self._load(_STEP, torch.zeros(1, dtype=torch.int64))))
        for (parameter, start, _), state in optimizer.shards():
            for name, values in state.items():
                source = self._most_exact if name == MASTER else partial(_of_state, name)
                self._fill(parameter, values, start, source)

    def _most_exact(self, weight: Place) -> Place:
        """An fp32 run has no master weights apart from the model's, and the next run may have another dtype."""
        master = _of_state(MASTER, weight)
        return master if master.key in self._stored.tensors else weight

    def _fill(self, parameter: Tensor, values: Tensor, start: int, source: Callable[[Place], Place]) -> None:
        for shard in self._shards[parameter]:
            for place, block in shard.blocks(values, start):
                self._load(source(place), block)

    def _load(self, place: Place, into: Tensor) -> Tensor:
        stored, folder = self._stored.tensors.get(place.key), self._stored.folder
        if stored is None or stored.shape != place.whole:
            found = f"has it with shape {list(stored.shape)}" if stored else "lacks it"
            raise UserError(f"this model has {place.key} with shape {list(place.whole)}, and {folder} {found}")
        return self._read(place.key, place.at, place.region, into)


def _of_state(name: str, weight: Place) -> Place:
    """The key is that of Megatron's `fully_reshardable` optimizer format."""
    return weight._replace(key=f"optimizer.state.{name}.{weight.key}")


Written = dict[Role, DataFile] | OSError


def write_state(folder: Path, state: Mapping[Role, StateTensors], *, in_background: bool) -> Future[Written]:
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


def _copied(blocks: StateTensors) -> StateTensors:
    return ((place, values.detach().to("cpu", copy=True)) for place, values in blocks)


def _made(role: Role, checkpoint: Path) -> Path:
    folder_of(role, checkpoint).mkdir(exist_ok=True)
    return folder_of(role, checkpoint)
