"""The loaders that a script iterates by itself inside a step, as for an evaluation."""

import contextlib
import dataclasses
import multiprocessing
import threading
import weakref
import zlib
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils.data import _DatasetKind
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from keel import _loop
from keel.torch._data import drift, generators, values
from keel.torch._data.workers import Start


def _wrap(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)


def _begin(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    """A loader with persistent workers draws their seed in its first pass only.

    A replacement's first pass comes later than its predecessor's, and a survivor's may be repeated, so that
    draw must not move the generator.
    """
    if not loader.persistent_workers or isinstance(loader.worker_init_fn, Start):
        original(iterator, loader)
        return
    drawn_on = generators.GLOBAL | ({"own": loader.generator} if loader.generator else {})
    states = generators.save(drawn_on)
    original(iterator, loader)
    generators.load(drawn_on, states)


@dataclasses.dataclass
class _Seeding:
    """Takes the place of `worker_init_fn`. A worker's draws must not depend on its earlier passes."""

    original: Callable[[int], None] | None
    seed: Any
    """Of the present pass, in shared memory. It stays the same for passes outside the loop."""

    def __call__(self, worker: int) -> None:
        if self.original:
            self.original(worker)
        create: Callable[..., Any] = _DatasetKind.create_fetcher
        last = None

        def create_fetcher(*arguments: Any) -> Any:
            nonlocal last
            if self.seed.value != last:
                last = self.seed.value
                generators.seed(f"{last} {worker}")
            return create(*arguments)

        _DatasetKind.create_fetcher = create_fetcher  # type: ignore[method-assign]


class Others:
    """Stands in for some methods of PyTorch's iterators while the loop runs."""

    def __init__(self, patches: contextlib.ExitStack) -> None:
        self._step: _loop.Step | None = None
        self._passes = 0
        self._thread = threading.get_ident()
        self._last: MutableMapping[object, tuple[int, Callable[[], object]]] = weakref.WeakKeyDictionary()
        for kind, name, wrapper in (
            (_BaseDataLoaderIter, "__init__", _begin),
            (_BaseDataLoaderIter, "__next__", self._fetch),
            (_MultiProcessingDataLoaderIter, "__init__", self._start_workers),
            (_MultiProcessingDataLoaderIter, "_reset", self._begin_pass),
        ):
            original = getattr(kind, name)
            patches.callback(setattr, kind, name, original)
            setattr(kind, name, _wrap(original, wrapper))

    def set_step(self, step: _loop.Step | None) -> None:
        """The one whose block is about to run."""
        self._step, self._passes = step, 0

    def _own_step(self) -> _loop.Step | None:
        """Another thread may be loading ahead for `data=`."""
        return self._step if threading.get_ident() == self._thread else None

    def _next_seed(self, loader: Any, step: _loop.Step) -> int:
        self._passes += 1
        state = (loader.generator or torch.default_generator).get_state()
        return hash((zlib.crc32(values.bytes_of(state)), step.index, self._passes))

    def _start_workers(self, original: Callable[..., None], iterator: Any, loader: Any) -> None:
        step, initialize = self._own_step(), loader.worker_init_fn
        if step and loader.persistent_workers and not isinstance(initialize, Start):
            seed = multiprocessing.RawValue("q", self._next_seed(loader, step))
            loader.worker_init_fn = iterator._keel_seeding = _Seeding(initialize, seed)
        try:
            original(iterator, loader)
        finally:
            loader.worker_init_fn = initialize

    def _begin_pass(
        self, original: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False
    ) -> None:
        if not first_iter and (step := self._own_step()) and hasattr(iterator, "_keel_seeding"):
            iterator._keel_seeding.seed.value = self._next_seed(loader, step)
        original(iterator, loader, first_iter)

    def _fetch(self, original: Callable[..., Any], iterator: Any) -> Any:
        """Notice it if a repeated step goes on from where the abandoned one left an iterator."""
        index, last = self._last.get(iterator, (-1, lambda: None))
        if (step := self._own_step()) and last() is not step:
            self._last[iterator] = step.index, weakref.ref(step)
            if index >= step.index and iterator._num_yielded:
                drift.report(
                    "has unprotected state: a DataLoader's iterator, kept from step to step, cannot go back",
                    "pass the loader to keel.torch.steps as data=",
                )
        return original(iterator)
