"""The objects that a State was given, at any depth. A script has other names for them, so they are refilled.

That holds for as long as each is still in its place. Whatever has taken that place comes back as a copy.
"""

import collections
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_MANY = 64
_MOST_FOLLOWED = 4096  # A longer container holds samples, and finding each again would slow every step.

Places = dict[object, "Places"]
"""Keys, each with the keys inside what it leads to."""


class Given(NamedTuple):
    find: Callable[[], Any]
    """None for a tensor that the script has dropped."""
    inside: dict[object, "Given"]


def _is_only_attributes(value: object) -> bool:
    """Whether a pickle has all of its attributes, and nothing else."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, type | types.FunctionType | types.ModuleType):
        return False
    methods = "__reduce_ex__", "__reduce__", "__getstate__"
    is_default = all(getattr(kind, name) is getattr(object, name) for name in methods)
    return kind is types.SimpleNamespace or (is_default and not getattr(kind, "__slots__", None))


def _items(value: object) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    return vars(value) if _is_only_attributes(value) else {}


def can_refill(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        spans = zip(value.shape, value.stride(), strict=True) if value.layout == torch.strided else ()
        is_expanded = value.numel() > 0 and any(size > 1 and not stride for size, stride in spans)
        return not (is_expanded or value.is_inference())
    kinds: tuple[type, ...] = torch.Generator, random.Random
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.ndarray):
            return bool(value.flags.writeable)
        kinds += numpy.random.Generator, numpy.random.RandomState
    containers = list, bytearray, collections.deque, dict, set
    return isinstance(value, kinds + containers) or _is_only_attributes(value)


def survey(values: Mapping[str, object], check: Callable[[str, object], None]) -> dict[object, Given]:
    """`check` is called for each object, with its path."""
    seen: set[int] = set()

    def within(holder: object, path: str) -> dict[object, Given]:
        found: dict[object, Given] = {}
        if isinstance(holder, dict | list | tuple | collections.deque) and len(holder) > _MOST_FOLLOWED:
            return found
        for key, item in _items(holder).items():
            if isinstance(item, str | int | float) or id(item) in seen:
                continue
            check(f"{path}{key}", item)
            if isinstance(item, tuple) or can_refill(item):
                seen.add(id(item))
                find = weakref.ref(item) if torch.is_tensor(item) else lambda item=item: item
                given = Given(find, within(item, f"{path}{key}."))
                if isinstance(key, str | int) and (given.inside or not isinstance(item, tuple)):
                    found[key] = given
        return found

    return within(values, "")


def each(given: Mapping[object, Given]) -> Iterator[object]:
    for find, inside in given.values():
        yield find()
        yield from each(inside)


def tensors_in(holder: object, depth: int = 4) -> Iterator[torch.Tensor]:
    """Long lists of numbers or samples must cost a step nothing, so the first item stands for all."""
    is_sequence = isinstance(holder, list | tuple | collections.deque)
    items: Any = holder if is_sequence else _items(holder).values()
    if len(items) <= _MANY or isinstance(next(iter(items)), torch.Tensor):
        for item in items:
            if isinstance(item, torch.Tensor):
                yield item
            elif depth and not isinstance(item, (str, int, float)):
                yield from tensors_in(item, depth - 1)


def places(given: Mapping[object, Given], holder: object) -> Places:
    """Where the objects still are. A tuple is made anew by each restoring, so any tuple will do."""
    items, found = _items(holder) if given else {}, {}
    for key, (find, inside) in given.items():
        item = items.get(key)
        if item is not None and (
            item is find() or (inside and type(item) is type(find()) and _is_tuple(item))
        ):
            found[key] = places(inside, item)
    return found


def _is_tuple(value: object) -> bool:
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))


def _fits(original: Any, saved: Any) -> bool:
    """A replacement may have made other objects than its predecessor."""
    if isinstance(original, torch.Tensor):
        return isinstance(saved, torch.Tensor)
    if (numpy := sys.modules.get("numpy")) and isinstance(original, numpy.ndarray):
        return isinstance(saved, numpy.ndarray) and original.shape == saved.shape
    return type(original) is type(saved)


def _pairs(given: Mapping[object, Given], kept: Places, holder: object) -> Iterator[tuple[Any, Any]]:
    """Originals and their saved copies."""
    items = _items(holder) if kept else {}
    for key in kept.keys() & given.keys() & items.keys():
        original, saved = given[key].find(), items[key]
        if _fits(original, saved):
            yield original, saved
            yield from _pairs(given[key].inside, kept[key], saved)


def _refill(original: Any, saved: Any, own: Callable[[object], Any]) -> None:
    if isinstance(original, torch.Tensor):
        with torch.no_grad():
            (original if original.shape == saved.shape else original.resize_(saved.shape)).copy_(saved)
    elif isinstance(original, list | bytearray | collections.deque):
        original.clear()
        original.extend(map(own, saved))
    elif isinstance(original, set):
        original.clear()
        original.update(saved)
    elif isinstance(original, dict) or _is_only_attributes(original):
        items: Any = _items(original)
        items.clear()
        for key, item in _items(saved).items():
            items[key] = own(item)
    elif isinstance(original, torch.Generator):
        original.set_state(saved.get_state())
    elif isinstance(original, random.Random):
        original.setstate(saved.getstate())
    elif hasattr(original, "bit_generator"):
        original.bit_generator.state = saved.bit_generator.state
    elif hasattr(original, "set_state"):
        original.set_state(saved.get_state(legacy=False))
    else:
        original[...] = saved


def restore(given: Mapping[object, Given], kept: Places, values: Mapping[str, object]) -> dict[str, Any]:
    """Refill the objects that were in their places when `values` was saved, and return it with those."""
    pairs = [pair for pair in _pairs(given, kept, values) if not isinstance(pair[0], tuple)]
    originals = {id(saved): original for original, saved in pairs}

    def own(item: Any) -> object:
        if _is_tuple(item):
            return getattr(type(item), "_make", tuple)(map(own, item))
        return originals.get(id(item), item)

    for original, saved in pairs:
        if original is not saved:
            _refill(original, saved, own)
    return {name: own(value) for name, value in values.items()}
