"""The position in the data, and the ways back to it."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from keel import _job, _lib
from keel._section import section
from keel.torch._data import batches, drift, prepared, sources
from keel.torch._data.parts import Parts
from keel.torch._data.sources import Mark, Origin
from keel.torch._state import Stateful

_KEPT_BATCHES = 2  # By default no more than two steps are repeated.
_END = object()


@dataclasses.dataclass(frozen=True)
class Position:
    epoch: int
    taken: int = 0
    origin: Origin | None = None
    """None until the epoch has begun."""
    mark: Mark | None = None
    """The newest that lies before the last batch taken."""
    fingerprint: int = 0
    """Of the last batch taken."""

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.taken


class _Recent(NamedTuple):
    batch: batches.Kept
    position: Position
    parts: bytes


def check(data: object, state: object) -> None:
    for name, entry in state.items() if isinstance(state, Mapping) else ():
        if isinstance(entry, DataLoader) and not isinstance(entry, Stateful):
            raise TypeError(f"state[{name!r}] is a DataLoader, which has no state_dict; pass it as data=")
    if data is None:
        return
    kind = type(data)
    if not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")):
        hint = "; to start a generator function anew for each epoch, make it a class's __iter__"
        raise TypeError(
            f"data must be a loader or another iterable, not {kind.__name__}{hint * callable(data)}"
        )
    is_builtin = kind.__module__ in ("builtins", "itertools")
    if isinstance(data, Iterator) and (is_builtin or isinstance(data, _BaseDataLoaderIter)):
        raise TypeError(
            f"data is an iterator ({kind.__name__}), which cannot go back after a fault; pass the loader "
            "itself, or an object whose __iter__ begins anew. Keel repeats it epoch after epoch"
        )


class Feed:
    """An entry of the state. Loading only sets the position: the next `take` brings the loader there."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._job = _job.current()
        self._parts = Parts(data=data)
        self._shard = prepared.Shard.of(data)
        self._source = sources.of(self._shard.inner if self._shard else data, self._parts)
        epochs = (getattr(part, "epoch", 0) for part in self._parts.with_epochs())
        self._position = Position(max((0, *(epoch for epoch in epochs if isinstance(epoch, int)))))
        self._source_place: tuple[int, int] | None = self._position.place
        self._recent: collections.deque[_Recent] = collections.deque(maxlen=_KEPT_BATCHES)
        # A loader that calls collectives can only go back on all ranks together.
        self._communicates = prepared.is_prepared(data) and not self._shard

    def covers(self, entry: object) -> bool:
        """Whether an entry of the script's state is the loader or its like, which must not go back twice."""
        return any(entry is part for part in self._parts.iterated.values())

    def state_dict(self) -> tuple[Position, bytes, bool, int]:
        return self._position, self._parts.save(with_global=False), self._communicates, self._job.size

    def load_state_dict(self, saved: tuple[Position, bytes, bool, int]) -> None:
        position, parts, communicates, ranks = saved
        if ranks == self._job.size:
            self._position = position
            self._parts.load(parts)
        else:
            taken = self._source.skippable(position.taken * ranks // self._job.size)
            self._position = Position(position.epoch, taken)
        self._communicates |= communicates
        if self._communicates or self._position.origin is None:
            self._source_place = None
            self._recent.clear()

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def take(self) -> Any:
        batch = self._take_recent()
        if batch is _END:
            batch = self._take_new()
        return self._shard.deliver(batch, self._position.taken) if self._shard else batch

    def close(self) -> None:
        if self._job.pid == os.getpid():
            self._recent.clear()
            self._source.close()
            if self._shard:
                self._shard.close()

    def _take_recent(self) -> Any:
        """A survivor has had the batch before."""
        for recent in self._recent:
            if recent.position.place == (self.epoch, self._position.taken + 1) and recent.batch.is_intact():
                batch = recent.batch.batch()
                if batches.fingerprint(batch) == recent.position.fingerprint:
                    self._position = recent.position
                    self._parts.load(recent.parts)
                    return batch
        return _END

    def _take_new(self) -> Any:
        is_there, self._source_place = self._source_place == self._position.place, None
        if not is_there:
            self._recent.clear()
            self._go_back()
        if self._position.origin is None:
            self._begin(*self._position.place)
        batch = self._fetch()
        if batch is _END and self._position.taken:
            self._begin(self.epoch + 1)
            batch = self._fetch()
        if batch is _END:
            raise ValueError(
                f"data has no batch for rank {self._job.rank} in epoch {self.epoch}; {self._hint()}"
            )
        self._source_place = self._position.place
        self._recent.append(_Recent(batches.Kept(batch), self._position, self._parts.save()))
        return batch

    def _hint(self) -> str:
        if self.epoch:
            return "it must begin anew each time that it is iterated"
        return "it is empty, or drop_last has dropped the rank's only batch"

    def _begin(self, epoch: int, skip: int = 0) -> None:
        self._recent.clear()
        if self._shard:
            self._shard.synchronize()
        origin, mark = self._source.origin(epoch), Mark(skip) if skip else None
        with self._noting_collectives():
            self._source.begin(origin, mark)
        self._position = Position(epoch, skip, origin, mark)

    def _fetch(self) -> Any:
        position = self._position
        mark = self._source.mark(position.taken) or position.mark
        with self._noting_collectives():
            batch = next(self._source, _END)
        if batch is not _END:
            if not position.taken:
                self._parts.find_more()
            fingerprint = batches.fingerprint(batch)
            self._position = Position(position.epoch, position.taken + 1, position.origin, mark, fingerprint)
        return batch

    @contextlib.contextmanager
    def _noting_collectives(self) -> Iterator[None]:
        count = _lib.library().keel_binding_calls
        before = count(self._job.handle)
        try:
            yield
        finally:
            self._communicates |= count(self._job.handle) != before

    def _go_back(self) -> None:
        position = self._position
        if position.origin is None:
            self._source.reset()
            return
        present = self._parts.save()
        found = self._replay(position.origin, position.mark)
        # A batch can be right by chance, but a whole epoch is loaded twice only for a wrong one.
        in_doubt = not self._communicates and (position.mark or found != position.fingerprint)
        if self._finds_missing(position.origin, position.mark) and in_doubt:
            found = self._replay(position.origin, position.mark)
        # Skipping fails if the loader has state that Keel has not found. Loading the whole epoch mends
        # that, unless the loader is not deterministic, which a second try shows for less.
        may_try_again = found != position.fingerprint and position.mark and not self._communicates
        if may_try_again and self._replay(position.origin, position.mark) == found:
            found = self._replay(position.origin, None)
        self._parts.load(present)
        if found != position.fingerprint:
            drift.report(
                f"loaded batch {position.taken - 1} of epoch {position.epoch} again and got another",
                "the data has changed, or the loader is not deterministic",
            )

    def _finds_missing(self, origin: Origin, mark: Mark | None) -> bool:
        """Whether the replay has made a saved generator, too late for it to get its state."""
        saved = origin.parts, mark.parts if mark else None
        missing = list(map(self._parts.missing, saved))
        self._parts.find_more()
        return missing != list(map(self._parts.missing, saved))

    def _replay(self, origin: Origin, mark: Mark | None) -> int | None:
        """Bring the source to the position. Returns the fingerprint of the last batch, if there is one."""
        self._source.begin_again(origin, mark)
        last_mark, batch = self._position.mark, _END
        for taken in range(mark.taken if mark else 0, self._position.taken):
            # Progress of this kind keeps the rank from being taken for stuck.
            with section("replaying the data", 1):
                if last_mark and last_mark.parts and taken == last_mark.taken:
                    self._parts.load(last_mark.parts)
                if (batch := next(self._source, _END)) is _END:
                    return None
        return batches.fingerprint(batch)
