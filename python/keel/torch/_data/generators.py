"""Random generators of torch, numpy and Python, handled alike."""

import contextlib
import importlib.util
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from keel.torch._data import values

GLOBAL: dict[str, Any] = {"torch": torch.default_generator, "python": random.random.__self__}  # type: ignore[attr-defined]
_KINDS: tuple[type, ...] = (torch.Generator, random.Random)
if importlib.util.find_spec("numpy"):
    import numpy.random

    GLOBAL["numpy"] = numpy.random.mtrand._rand
    _KINDS += numpy.random.RandomState, numpy.random.Generator


def is_private(value: object) -> bool:
    """Whether it is a generator with a state, other than the global ones."""
    if not issubclass(type(value), _KINDS) or isinstance(value, random.SystemRandom):
        return False
    return all(value is not generator for generator in GLOBAL.values())


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return values.bytes_of(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(values.tensor_of(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def save(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state_of(generator) for name, generator in generators.items()}


def load(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        _set_state(generators[name], states[name])


def seed(text: str) -> None:
    """The global generators, each with another number."""
    numbers = random.Random(text)
    for generator in GLOBAL.values():
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(
            numbers.getrandbits(32)
        )


def _branch(epoch: int) -> dict[str, Any]:
    """New states for the global generators. Ranks that agree on one of them agree on its branch."""
    states = save(GLOBAL)
    for generator in GLOBAL.values():
        if isinstance(generator, torch.Generator):
            generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + epoch)
        else:
            generator.seed((int(generator.random() * 2**32) + epoch) % 2**32)
    branch = save(GLOBAL)
    load(GLOBAL, states)
    return branch


class Apart:
    """An iterator that shares the global generators for its first item only, and then has a branch of them.

    What it draws would otherwise depend on what the steps drew in between, which a replay cannot know.
    """

    def __init__(self, items: Iterator[Any], epoch: int, branch: dict[str, Any] | None = None) -> None:
        self._items, self._epoch = items, epoch
        self.branch = branch

    def __iter__(self) -> "Apart":
        return self

    def __next__(self) -> Any:
        if self.branch is None:
            item = next(self._items)
            self.branch = _branch(self._epoch)
            return item
        with self._on_branch(self.branch):
            return next(self._items)

    def skip(self, count: int) -> None:
        if count and self.branch is None:
            next(self, None)
            count -= 1
        if count and self.branch is not None:
            with self._on_branch(self.branch):
                for _ in zip(range(count), self._items, strict=False):
                    pass

    @contextlib.contextmanager
    def _on_branch(self, branch: dict[str, Any]) -> Iterator[None]:
        states = save(GLOBAL)
        load(GLOBAL, branch)
        try:
            yield
        finally:
            self.branch = save(GLOBAL)
            load(GLOBAL, states)
