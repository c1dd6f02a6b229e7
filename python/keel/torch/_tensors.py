"""Tensors as the plain buffers that libkeel takes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from keel._lib import Error

Tensors = list[torch.Tensor]

_TYPES = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float32: 2,
    torch.float64: 3,
    torch.int8: 4,
    torch.uint8: 5,
    torch.int16: 6,
    torch.uint16: 7,
    torch.int32: 8,
    torch.uint32: 9,
    torch.int64: 10,
    torch.uint64: 11,
    torch.bool: 12,
}
_REDUCTIONS = {
    dist.ReduceOp.SUM: 0,
    dist.ReduceOp.AVG: 1,
    dist.ReduceOp.PRODUCT: 2,
    dist.ReduceOp.MIN: 3,
    dist.ReduceOp.MAX: 4,
    dist.ReduceOp.BAND: 5,
    dist.ReduceOp.BOR: 6,
    dist.ReduceOp.BXOR: 7,
}


def kind_of(op: Any) -> Any:
    return op if isinstance(op, dist.ReduceOp.RedOpType) else op.op


def reduction_of(op: Any, tensor: torch.Tensor) -> tuple[int, float | None]:
    """The library's reduction, and what to multiply this rank's part by before it."""
    kind = kind_of(op)
    reduction = _REDUCTIONS.get(kind)
    if reduction is not None and tensor.dtype in _TYPES:
        return reduction, None
    if kind == dist.ReduceOp.PREMUL_SUM and tensor.dtype.is_floating_point and tensor.dtype in _TYPES:
        return _REDUCTIONS[dist.ReduceOp.SUM], float(op.factor)
    if kind in (dist.ReduceOp.SUM, dist.ReduceOp.AVG) and tensor.dtype.to_real() in _TYPES:
        return _REDUCTIONS[kind], None
    raise Error(f"the keel backend cannot take the {kind.name} of {tensor.dtype}")


def tensors_in(value: object) -> Tensors:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def copy_back(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    # Any thread may get here, and only this mode may write to both parameters and inference tensors.
    with torch.inference_mode():
        for tensor, copy in pairs:
            tensor.data.copy_(copy)  # As with NCCL, autograd is not to see a change.


class Buffer:
    """Tensors back to back in the host's memory, in row-major order. A copy, unless they lie so already."""

    def __init__(self, tensors: Sequence[torch.Tensor], *, filled: bool, factor: float | None = None) -> None:
        """`filled`: the library reads the buffer, and does not only write it."""
        self.flat = first = tensors[0]
        self._tensors, dtype, numel = tensors, first.dtype, 0
        for tensor in tensors:
            if tensor.layout is not torch.strided:
                raise Error(
                    f"of {tensor.layout} tensors, the keel backend can only all-reduce one in COO form"
                )
            if tensor.dtype is not dtype:
                raise Error(f"one operation cannot carry both {dtype} and {tensor.dtype}")
            numel += tensor.numel()
        # Complex numbers travel as pairs, and types that the library lacks as bytes.
        carried = dtype if dtype in _TYPES else dtype.to_real() if dtype.to_real() in _TYPES else torch.uint8
        self.type = _TYPES[carried]
        self._scale = 1 if carried is dtype else dtype.itemsize // carried.itemsize
        self.numel, self.count = numel, numel * self._scale
        self._copied = False
        self.address = self._locate(filled, factor)

    def _locate(self, filled: bool, factor: float | None) -> int:
        first = self.flat
        if len(self._tensors) == 1 and first.is_cpu and is_plain(first) and factor is None:
            return first.data_ptr()
        if not first.is_cpu:  # The result may be copied back by a thread that has another stream.
            torch.get_device_module(first.device).current_stream(first.device).synchronize()
        self.flat, self._copied = torch.empty(self.numel, dtype=first.dtype, device="cpu"), True
        for tensor, part in self._pairs() if filled else ():
            part.copy_(tensor.detach())
        if factor is not None:
            self.flat.mul_(factor)
        return self.flat.data_ptr()

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        parts = self.flat.split([tensor.numel() for tensor in self._tensors])
        return [(tensor, part.view(tensor.shape)) for tensor, part in zip(self._tensors, parts, strict=True)]

    def counts(self, numels: Sequence[int] | None = None) -> ctypes.Array[ctypes.c_size_t]:
        """The library's counts for parts of these many elements; by default, for each tensor."""
        numels = [tensor.numel() for tensor in self._tensors] if numels is None else numels
        return (ctypes.c_size_t * len(numels))(*(numel * self._scale for numel in numels))

    def unpack(self) -> None:
        if self._copied:
            copy_back(self._pairs())


class Outline(Buffer):
    """The type and count of tensors whose bytes the library will not touch."""

    def _locate(self, filled: bool, factor: float | None) -> int:
        return 1  # Anything but NULL.
