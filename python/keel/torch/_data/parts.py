"""What decides a loader's batches, found by looking through its objects: most have no state_dict."""

import collections
import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from keel.torch._data import generators, values

_MOST_OBJECTS = 5000
_MOST_ITEMS = 64  # A longer container holds samples, not transforms.
_OPAQUE = (str, bytes, int, float, type, types.NoneType, types.ModuleType, torch.Tensor, _BaseDataLoaderIter)


def is_the_scripts(code: types.FunctionType | type) -> bool:
    module = str(code.__module__)
    if isinstance(code, type):
        file = getattr(sys.modules.get(module), "__file__", None) or ""
    else:
        file = code.__code__.co_filename
    return module.partition(".")[0] not in sys.stdlib_module_names and "-packages/" not in file


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, types.CodeType) else ()


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents
    for name in _names_in(function.__code__) if is_the_scripts(function) else ():
        yield name, function.__globals__.get(name)


def _few_items(value: Any) -> list[object]:
    """A copy, as a thread may add one. A subclass's own methods may load or fetch, so none is called."""
    base: Any = next(base for base in (dict, list, tuple) if issubclass(type(value), base))
    if base.__len__(value) > _MOST_ITEMS:
        return []
    return list(dict.values(value) if base is dict else base.__iter__(value))


def attributes_of(value: object) -> list[tuple[str, object]]:
    """A copy, had without the `__getattribute__` of a proxy."""
    with contextlib.suppress(AttributeError, TypeError):
        return list(object.__getattribute__(value, "__dict__").items())
    return []


def _children(value: Any) -> Iterator[tuple[str, object]]:
    """Each with its part of a path. A colon marks what code refers to, as against what an object holds."""
    kind: Any = type(value)
    if kind is types.FunctionType:
        yield from ((f":{name}", used) for name, used in _used_by(value))
    elif kind is types.MethodType:
        yield from ((":self", value.__self__), (":function", value.__func__))
    elif kind is functools.partial:
        yield from ((":function", value.func), (":arguments", value.args), (":keywords", value.keywords))
    elif issubclass(kind, dict | list | tuple):
        yield from ((f".{number}", item) for number, item in enumerate(_few_items(value)))
    else:
        yield from ((f".{name}", item) for name, item in attributes_of(value))
        yield from _in_class(kind)


@functools.cache
def _in_class(kind: type) -> list[tuple[str, object]]:
    return [
        (f":{base.__name__}:{name}", item)
        for base in kind.__mro__
        for name, item in vars(base).items()
        if (type(item) is types.FunctionType and is_the_scripts(item)) or generators.is_private(item)
    ]


def _attributes_of(value: object) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ else {}


def walk(
    roots: Mapping[str, object], enters: Callable[[type], bool] = lambda _: True
) -> Iterator[tuple[str, Any]]:
    """Nearest first, each object under a path that is the same in every process."""
    queue = collections.deque(roots.items())
    seen: set[int] = set()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen and not issubclass(type(value), _OPAQUE):
            seen.add(id(value))
            yield path, value
            if enters(type(value)):
                queue.extend((path + part, child) for part, child in _children(value))


def _is_iterated(value: object) -> bool:
    """A sampler, a stream or a loader, as against a collection of samples."""
    kind = type(value)
    return issubclass(kind, IterableDataset) or (
        hasattr(kind, "__iter__") and not hasattr(kind, "__getitem__")
    )


class Parts:
    """The random generators within reach of some objects, and the attributes of those that are iterated."""

    def __init__(self, **roots: object) -> None:
        self._roots = roots
        self._first: dict[str, dict[str, bytes | None]] = {}
        self.search()

    def search(self) -> None:
        found = dict(walk(self._roots))
        self._generators = {path: value for path, value in found.items() if generators.is_private(value)}
        self._held = {path: value for path, value in found.items() if ":" not in path}
        self.iterated = {path: value for path, value in self._held.items() if _is_iterated(value)}
        for path in self.iterated.keys() - self._first.keys():
            attributes = _attributes_of(self.iterated[path]).items()
            self._first[path] = {name: values.write_if_plain(value) for name, value in attributes}

    def find_more(self) -> None:
        """Datasets often make a generator for their first sample, so that each worker has its own."""
        found = {path: value for path, value in walk(self._roots) if generators.is_private(value)}
        self._generators = found | self._generators

    def missing(self, saved: bytes | None) -> set[str]:
        """The generators that were saved, and have not been found in this process."""
        states = values.read(saved)[0] if saved else {}
        return set(states) - self._generators.keys() - generators.GLOBAL.keys()

    def loaders(self) -> list[DataLoader[Any]]:
        return [value for value in self._held.values() if issubclass(type(value), DataLoader)]

    def with_epochs(self) -> Iterable[Any]:
        """The outermost objects that have `set_epoch`. They tell those inside them."""
        found = {path: value for path, value in self._held.items() if hasattr(type(value), "set_epoch")}
        return [value for path, value in found.items() if not any(path.startswith(f"{p}.") for p in found)]

    def _changes(self, path: str) -> dict[str, bytes | None]:
        first = self._first[path]
        attributes = _attributes_of(self.iterated[path]).items()
        now = {name: values.write_if_plain(value) for name, value in attributes if first.get(name, True)}
        return {name: data for name, data in now.items() if data != first.get(name)}

    def save(self, *, with_global: bool = True, with_attributes: bool = False) -> bytes:
        """Only attributes that have changed are saved: a replacement has made the others itself."""
        states = generators.save(self._generators | (generators.GLOBAL if with_global else {}))
        changes = {path: self._changes(path) for path in self.iterated} if with_attributes else None
        return pickle.dumps((states, changes), pickle.HIGHEST_PROTOCOL)

    def load(self, saved: bytes) -> None:
        states, changes = values.read(saved)
        generators.load(self._generators | generators.GLOBAL, states)
        if changes is not None:
            self.load_attributes(changes)

    def load_attributes(self, changes: Mapping[str, Mapping[str, bytes | None]]) -> None:
        """The others get the values that they had at first."""
        for path, value in self.iterated.items():
            wanted = {name: self._first[path].get(name) for name in self._changes(path)}
            wanted |= changes.get(path, {})
            _attributes_of(value).update({name: values.read(data) for name, data in wanted.items() if data})
