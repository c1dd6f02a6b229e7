"""The loop over steps, whatever the framework."""

import contextlib
import ctypes
import operator
import os
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Protocol, Self, TypeVar

from keel import _edits, _job, _lib

_NO_BLOCK = "the body of this loop is not inside `with step:`, so one rank's fault will end the others too"


class Step:
    """One step, and as a context manager its transaction: another rank's fault ends the block quietly."""

    index: int
    repeated: bool
    """Whether some rank had begun this step before a fault, so that its side effects may exist already."""

    def __init__(self, job: _job.Job, index: int) -> None:
        self.index = index
        self.repeated = _lib.library().keel_step_repeated(job.handle)
        self._job = job
        self._entered = self._failed = False

    def __repr__(self) -> str:
        return f"Step(index={self.index}, repeated={self.repeated})"

    def stop(self) -> None:
        """Make this step the last, on every rank. One rank's call is enough."""
        _lib.library().keel_stop(_job.current().handle)

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        # Frameworks wrap errors in their own, so the state of the job tells more than the error's type.
        # An error of the script's own that is swallowed here comes again when the step is repeated.
        interrupted = isinstance(error, Exception) and _job.current().is_interrupted()
        self._failed = error is not None and not interrupted
        return interrupted


_Step = TypeVar("_Step", bound=Step, covariant=True)


class Framework(Protocol[_Step]):
    """What a framework does at the turns of one loop."""

    def settle(self) -> None:
        """Wait until nothing in the background can touch the state."""

    def save(self) -> None:
        """Tell the library where the state is now."""

    def load(self) -> None:
        """Take the state back from the snapshot."""

    def begin_step(self, job: _job.Job, index: int) -> _Step | None:
        """None if another rank's fault has ended the step already."""

    def close(self) -> None: ...


def _load(job: _job.Job, framework: Framework[Step]) -> None:
    """Other nodes' slices come by collectives. After a fault in one, the next advance begins again."""
    try:
        framework.load()
    except _lib.Error as error:
        if error.code != _lib.EPEER or not job.is_interrupted():
            raise


def _advance(job: _job.Job, framework: Framework[_Step], start: int, end: int) -> _Step | None:
    index = ctypes.c_uint64()
    framework.settle()
    while (
        status := _lib.call("keel_binding_advance", job.handle, start, end, ctypes.byref(index))
    ) != _lib.DONE:
        if status == _lib.SAVE:
            framework.save()
            continue
        if status == _lib.LOAD:
            _load(job, framework)
        elif step := framework.begin_step(job, index.value):
            return step
        framework.settle()
    return None


def _loop(begin: Callable[[], Framework[_Step]], start: int, end: int) -> Iterator[_Step]:
    job, library = _job.current(), _lib.library()
    # The library would take a loop inside another for more steps of that one.
    if not library.keel_binding_is_before_loop(job.handle):
        raise _lib.Error("a job has one loop over steps, and this is a second; count epochs from step.index")
    _edits.check(job)
    framework = begin()
    step, is_first = None, True
    try:
        while step := _advance(job, framework, start, end):
            step._entered = False  # The framework may have used the block itself.
            yield step
            # Such a script runs well until its first fault, which may be days away.
            if is_first and not step._entered:
                warnings.warn(_NO_BLOCK, stacklevel=2)
            is_first = False
    except GeneratorExit:
        if step and not step._failed and job.pid == os.getpid():
            with contextlib.suppress(_lib.Error):  # The job is ending, and nobody can catch this here.
                _lib.call("keel_binding_break", job.handle)
    finally:
        framework.close()
        if job.pid == os.getpid():
            library.keel_binding_abandon(job.handle)


def steps(begin: Callable[[], Framework[_Step]], total: int | None, start: int) -> Iterator[_Step]:
    """Bad bounds are refused at once. `begin` is called when the first step is asked for."""
    end = _lib.FOREVER if total is None else operator.index(total)
    if not (0 <= operator.index(start) < _lib.FOREVER and 0 <= end <= _lib.FOREVER):
        raise ValueError(f"steps are counted from 0: start={start} and total={total} make no sense")
    return _loop(begin, start, end)
