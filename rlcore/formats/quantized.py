"""Released FP8 and MXFP4 tensors, read as the bf16 tensors that they stand for. See docs/convert.md.

They are bf16 whatever the run's dtype, so that a folder is one model with one fingerprint, and equals its conversion.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import embedding

from rlcore.core.errors import UserError
from rlcore.core.files import read_json
from rlcore.families.quantization import Quantization, read_quantization
from rlcore.families.slice_map import Region
from rlcore.formats.tensor_files import FLOAT_TYPES, FileCache, FileTensor, Header

_RUN_NUMEL = 2**18  # so many values are in fp32 at a time, and stay in the CPU's cache

_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_EXPONENT_TYPES = ("F8_E8M0", "U8")  # a byte e stands for 2 ** (e - 127)
_FP8_SCALES = "_scale_inv"  # follows the weight's name. Despite that name, the weight is multiplied by it.
_ACTIVATION_SCALE = "activation_scale"  # only FP8 matrix products use it

_MX_BLOCKS, _MX_SCALES = "_blocks", "_scales"
_MX_GROUP = 32  # values that share a scale, two to a byte
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the lower three bits; the fourth is the sign


@dataclass(frozen=True)
class BlockScaled(FileTensor):
    """An FP8 matrix, or a stack of them, with a scale for each block. The blocks at the far edges may be smaller."""

    values: Header
    scales: Header
    block: tuple[int, int]

    def read(self, files: FileCache, region: Region) -> Tensor:
        *stack, rows, columns = region
        scales = _as_factors(self.scales.read_whole(files)).reshape(*self.shape[:-2], *_grid(self.shape, self.block))
        by_row = torch.arange(rows.start, rows.stop) // self.block[0]
        by_column = torch.arange(columns.start, columns.stop) // self.block[1]
        values = self.values.read(files, region)
        result = torch.empty(values.shape, dtype=torch.bfloat16)
        for at in product(*(range(len(axis)) for axis in stack)):
            own = scales[tuple(axis[place] for axis, place in zip(stack, at, strict=True))]
            for run in _runs(len(rows), len(columns)):
                blocks, of_row = by_row[run].unique_consecutive(return_inverse=True)
                result[at][run] = values[at][run].float().mul_(own[blocks][:, by_column].index_select(0, of_row))
        return result


@dataclass(frozen=True)
class Mxfp4(FileTensor):
    """Experts' matrices [experts, inputs, outputs], as transformers holds them. The file has them transposed."""

    blocks: Header  # [experts, outputs, groups of inputs, 16 bytes]
    scales: Header  # [experts, outputs, groups of inputs]

    def read(self, files: FileCache, region: Region) -> Tensor:
        experts, inputs, outputs = region
        groups = range(inputs.start // _MX_GROUP, -(-inputs.stop // _MX_GROUP))
        scales = self.scales.read(files, (experts, outputs, groups))
        blocks = self.blocks.read(files, (experts, outputs, groups, range(_MX_GROUP // 2)))
        fp4 = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in _FP4_MAGNITUDES])
        pairs = torch.cartesian_prod(fp4, fp4).flip(1)  # by the byte, whose lower half comes first
        result, skipped = torch.empty(tuple(map(len, region)), dtype=torch.bfloat16), inputs.start % _MX_GROUP
        for at, run in product(range(len(experts)), _runs(len(outputs), len(inputs))):
            values = embedding(blocks[at, run].int(), pairs).flatten(-2).mul_(_as_factors(scales[at, run])[..., None])
            result[at, :, run] = values.flatten(1)[:, skipped : skipped + len(inputs)].T
        return result


def _runs(rows: int, width: int) -> list[slice]:
    step = max(1, _RUN_NUMEL // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _as_factors(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def dequantized(headers: Iterable[Header], folder: Path) -> list[FileTensor]:
    """A folder's tensors, with one bf16 tensor in place of each quantized one and its scales."""
    by_name = {header.name: header for header in headers}
    fp8 = [header for header in by_name.values() if header.dtype in _FP8_TYPES]
    mxfp4 = [header for header in by_name.values() if header.dtype == "U8" and header.name.endswith(_MX_BLOCKS)]
    tensors: list[FileTensor] = []
    if fp8:
        block = _declared(folder, "fp8", fp8[0]).block
        tensors += [_block_scaled(each, _scales_of(each, each.name + _FP8_SCALES, by_name), block) for each in fp8]
        by_name = {name: header for name, header in by_name.items() if not name.endswith(_ACTIVATION_SCALE)}
    if mxfp4:
        _declared(folder, "mxfp4", mxfp4[0])
        for each in mxfp4:
            tensors.append(_mxfp4(each, _scales_of(each, each.name.removesuffix(_MX_BLOCKS) + _MX_SCALES, by_name)))
    for header in [*fp8, *mxfp4]:
        del by_name[header.name]
    if stray := next((header for name, header in by_name.items() if name.endswith(_FP8_SCALES)), None):
        weight = stray.name.removesuffix(_FP8_SCALES)
        fault = f"is stored as {by_name[weight].dtype}" if weight in by_name else "is missing"
        raise UserError(f"{stray.file}: {stray.name} holds the scales of an FP8 tensor, but {weight} {fault}")
    return [*by_name.values(), *tensors]


def _declared(folder: Path, method: str, example: Header) -> Quantization:
    file = folder / "config.json"
    quantization = read_quantization(read_json(file), str(file))
    if not quantization or quantization.method != method:
        raise UserError(
            f"{example.file}: {example.name} is quantized as {method.upper()}, but {file} has no quantization_config "
            f"with quant_method={method!r}; use the config.json that was released with these weights"
        )
    return quantization


def _scales_of(weight: Header, name: str, headers: dict[str, Header]) -> Header:
    """Takes them out of `headers`."""
    if name not in headers:
        raise UserError(f"{weight.file}: {weight.name} is quantized, but the folder lacks its scales, {name}")
    scales = headers.pop(name)
    if scales.dtype not in (*FLOAT_TYPES, *_EXPONENT_TYPES):
        raise UserError(f"{scales.file}: {name} is stored as {scales.dtype}, which is not a valid type for scales")
    return scales


def _block_scaled(weight: Header, scales: Header, block: tuple[int, int] | None) -> BlockScaled:
    if len(weight.shape) < 2:
        raise UserError(f"{weight.file}: {weight.name} is stored as FP8, but is not a matrix")
    *stack, rows, columns = weight.shape
    if block:
        shapes, cause = [(*stack, *_grid(weight.shape, block))], f"with weight_block_size={list(block)}"
    else:  # a scale for each matrix; gate and up keep one each where they are stacked
        shapes = [(*stack, *tail) for tail in [(), (1,), (1, 1), *([(2, 1)] if stack and rows % 2 == 0 else [])]]
        is_halved = scales.shape == (*stack, 2, 1)
        block, cause = (rows // 2 if is_halved else rows, columns), "without a weight_block_size"
    if scales.shape not in shapes:
        raise UserError(
            f"{scales.file}: {scales.name} has shape {list(scales.shape)}, but a weight of shape "
            f"{list(weight.shape)} {cause} needs {list(shapes[0])}"
        )
    return BlockScaled(weight.name, weight.file, weight.shape, "BF16", weight, scales, block)


def _mxfp4(blocks: Header, scales: Header) -> Mxfp4:
    if len(blocks.shape) != 4 or blocks.shape != (*scales.shape, _MX_GROUP // 2):
        raise UserError(
            f"{blocks.file}: {blocks.name} has shape {list(blocks.shape)} and its scales have {list(scales.shape)}, "
            f"but MXFP4 needs [experts, outputs, groups, {_MX_GROUP // 2}] and [experts, outputs, groups]"
        )
    experts, outputs, groups = scales.shape
    shape = experts, groups * _MX_GROUP, outputs
    return Mxfp4(blocks.name.removesuffix(_MX_BLOCKS), blocks.file, shape, "BF16", blocks, scales)
