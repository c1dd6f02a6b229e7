"""Values that are cheap to save in every step, and that mean the same in another process."""

import collections
import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch

MOST_BYTES = 1 << 20
_BYTES_FOR_AN_ITEM = 1024  # Many small ones are slow rather than large.

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size))
_DICTS = dict, collections.OrderedDict, collections.Counter
_CONTAINERS = frozenset((list, tuple, set, collections.deque, *_DICTS))


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


def is_constant(value: Any) -> bool:
    return is_scalar(value) or (type(value) is tuple and all(map(is_constant, value)))


def storage_of(tensor: torch.Tensor) -> int:
    """Its address, or 0 for any but an ordinary tensor with data."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized or tensor.is_nested:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def is_table(value: Any) -> bool:
    """A tensor that nothing trains, and whose changes are counted."""
    return type(value) is torch.Tensor and not (value.requires_grad or value.is_inference())


class Judge:
    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = parameters

    @functools.cached_property
    def _storages(self) -> set[int]:
        """A copy cannot stand for a view of a parameter."""
        return {0, *map(storage_of, self._parameters)}

    def _bytes_of(self, value: Any) -> int | None:
        numpy = sys.modules.get("numpy")
        if type(value) is torch.Tensor:
            is_empty = not value.numel() and value.layout == torch.strided and not value.is_meta
            is_data = is_empty or storage_of(value) not in self._storages
            return value.nbytes if is_data and not (value.requires_grad and value.is_leaf) else None
        if numpy and (type(value) is numpy.ndarray or issubclass(type(value), numpy.number | numpy.bool_)):
            return None if value.dtype.hasobject else int(value.nbytes)
        return 0 if type(value) in _SCALARS else None

    def is_plain(self, value: object) -> bool:
        left, unvisited = MOST_BYTES, [value]
        while unvisited and left >= 0:
            item: Any = unvisited.pop()
            if type(item) in _CONTAINERS:
                left -= len(item) * _BYTES_FOR_AN_ITEM
                if left < 0:
                    return False
                unvisited += (*item, *item.values()) if type(item) in _DICTS else item
            elif (size := self._bytes_of(item)) is None:
                return False
            else:
                left -= size
        return left >= 0


def copy_of(value: Any) -> Any:
    """Of a plain value."""
    if type(value) is torch.Tensor:
        return value.detach().clone()
    if type(value) in _DICTS:
        return type(value)({key: copy_of(item) for key, item in value.items()})
    if type(value) is collections.deque:
        return collections.deque(map(copy_of, value), value.maxlen)
    if type(value) in _CONTAINERS:
        return type(value)(map(copy_of, value))
    return value if type(value) in _SCALARS else value.copy()


class Original:
    """A plain value that can change in place, and how it was at first."""

    def __init__(self, value: object) -> None:
        self.value, self.copy = value, copy_of(value)
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}

    def has_changed(self) -> bool:
        return not self._equal(self.value, self.copy)

    def _equal(self, value: Any, copy: Any) -> bool:
        kind = type(value)
        if value is copy or kind is not type(copy):
            return value is copy
        if kind is torch.Tensor:
            return self._equal_tensors(value, copy)
        if kind in _SCALARS or kind is set:
            return bool(value == copy)
        if kind not in _CONTAINERS:
            return bool(value.tobytes() == copy.tobytes())
        if kind in _DICTS:
            return list(value) == list(copy) and all(map(self._equal, value.values(), copy.values()))
        return len(value) == len(copy) and all(map(self._equal, value, copy))

    def _equal_tensors(self, value: torch.Tensor, copy: torch.Tensor) -> bool:
        """A version misses writes through `.data`, and counts DDP's broadcasts, but is quick to read."""
        version = 0 if value.is_inference() else value._version
        seen, seen_version = self._versions.get(id(copy), (None, 0))
        if seen is value and seen_version == version and not (value.is_cpu and value.numel() <= 1024):
            return True
        if not (value.device == copy.device and value.dtype == copy.dtype and torch.equal(value, copy)):
            self._versions.pop(id(copy), None)
            return False
        self._versions[id(copy)] = value, version
        return True
