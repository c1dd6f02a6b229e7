"""Tensors as the plain buffers that libkeel takes."""

import ctypes
from collections.abc import Sequence

import torch
import torch.distributed as dist

from keel._lib import Error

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


def reduction_of(op: dist.ReduceOp | dist.ReduceOp.RedOpType, tensor: torch.Tensor) -> int:
    kind = op if isinstance(op, dist.ReduceOp.RedOpType) else op.op
    if kind not in _REDUCTIONS:
        raise Error(f"the keel backend has no reduction {kind.name}")
    real = tensor.dtype.to_real() if kind in (dist.ReduceOp.SUM, dist.ReduceOp.AVG) else tensor.dtype
    if real not in _TYPES:
        raise Error(f"the keel backend cannot take the {kind.name} of {tensor.dtype}")
    return _REDUCTIONS[kind]


def _check(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise Error(f"the keel backend carries dense CPU tensors, not {tensor.layout} on {tensor.device}")


class Buffer:
    """One or more tensors, back to back in row-major order. A copy, unless that is how they lie already."""

    def __init__(self, tensors: Sequence[torch.Tensor], *, filled: bool) -> None:
        """`filled`: the library reads the buffer, and does not only write it."""
        first = tensors[0]
        for tensor in tensors:
            _check(tensor)
            if tensor.dtype != first.dtype:
                raise Error(f"one operation cannot carry both {first.dtype} and {tensor.dtype}")
        self._tensors = tensors
        self._copied = len(tensors) > 1 or not first.is_contiguous() or first.is_conj() or first.is_neg()
        self.flat = first
        if self._copied:
            self.flat = torch.empty(sum(t.numel() for t in tensors), dtype=first.dtype, device="cpu")
            for tensor, part in self._pairs() if filled else ():
                part.copy_(tensor.detach())
        # Complex numbers travel as pairs, and types that the library lacks as bytes.
        carried = first.dtype if first.dtype in _TYPES else first.dtype.to_real()
        carried = carried if carried in _TYPES else torch.uint8
        self.type = _TYPES[carried]
        self._scale = first.dtype.itemsize // carried.itemsize
        self.address = self.flat.data_ptr()
        self.count = self.flat.numel() * self._scale

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        parts = self.flat.split([tensor.numel() for tensor in self._tensors])
        return [(tensor, part.view(tensor.shape)) for tensor, part in zip(self._tensors, parts, strict=True)]

    def counts(self, numels: Sequence[int] | None = None) -> ctypes.Array[ctypes.c_size_t]:
        """The library's counts for parts of these many elements; by default, for each tensor."""
        numels = [tensor.numel() for tensor in self._tensors] if numels is None else numels
        return (ctypes.c_size_t * len(numels))(*(numel * self._scale for numel in numels))

    def unpack(self) -> None:
        if self._copied:
            # Any thread may get here, and only this mode may write to both parameters and inference tensors.
            with torch.inference_mode():
                for tensor, part in self._pairs():
                    tensor.copy_(part)
