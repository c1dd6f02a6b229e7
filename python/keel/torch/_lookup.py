"""Finding objects: inside others, or of classes that only some scripts import."""

import gc
import sys
from collections.abc import Iterator
from typing import Any


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def held_by(holder: object) -> Iterator[object]:
    """An object's attributes, with the items of containers in their place."""
    for value in getattr(holder, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        yield from items if isinstance(value, dict | list | tuple) else (value,)


def instances(module: str, name: str) -> list[Any]:
    """All that are alive. This walks the heap."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    gc.collect()  # Discarded ones must be gone in every process alike.
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]
