"""The loop over steps."""

import contextlib
import ctypes
import operator
import os
from collections.abc import Iterator, Mapping
from types import TracebackType

import torch.distributed as dist

from keel import _job, _lib
from keel.torch import _backend, _protected, _work
from keel.torch._state import Replicated, Stateful


class Step:
    """One step, and as a context manager its transaction: another rank's fault ends the block quietly."""

    index: int
    repeated: bool
    """Whether some rank had begun this step before a fault, so that its side effects may exist already."""

    def __init__(self, job: _job.Job, index: int) -> None:
        self.index = index
        self.repeated = _lib.library().keel_step_repeated(job.handle)
        self._job = job
        self._failed = False

    def __repr__(self) -> str:
        return f"Step(index={self.index}, repeated={self.repeated})"

    def stop(self) -> None:
        """Make this step the last, on every rank. One rank's call is enough."""
        _lib.library().keel_stop(_job.current().handle)

    def __enter__(self) -> "Step":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        # PyTorch wraps errors in its own, so the state of the job tells more than the exception's type.
        # An error of the script's own that is swallowed here comes again when the step is repeated.
        interrupted = isinstance(error, Exception) and _job.current().is_interrupted()
        self._failed = error is not None and not interrupted
        return interrupted


def _has_foreign_group() -> bool:
    configs = dist.distributed_c10d._world.pg_backend_config
    return any(config != f"cpu:{_backend.NAME}" and group.size() > 1 for group, config in configs.items())


def _load(job: _job.Job, protected: _protected.Protected) -> None:
    """Other nodes' slices come by collectives. After a fault in one, the next advance begins again."""
    try:
        protected.load()
    except _lib.Error as error:
        if error.code != _lib.EPEER or not job.is_interrupted():
            raise


def _advance(job: _job.Job, protected: _protected.Protected, start: int, end: int) -> Step | None:
    index = ctypes.c_uint64()
    if _has_foreign_group():
        _lib.library().keel_binding_set_foreign(job.handle)
    _work.settle_all()
    while status := _lib.call("keel_binding_advance", job.handle, start, end, ctypes.byref(index)):
        if status == _lib.DONE:
            return None
        if status == _lib.SAVE:
            protected.save()
        else:
            _load(job, protected)
            _work.settle_all()
    protected.begin_step()
    return Step(job, index.value)


def _loop(state: Mapping[str, Stateful | Replicated], start: int, end: int) -> Iterator[Step]:
    job, library = _job.current(), _lib.library()
    protected = _protected.Protected(state)
    step = None
    try:
        while step := _advance(job, protected, start, end):
            yield step
    except GeneratorExit:
        if step and not step._failed and job.pid == os.getpid():
            with contextlib.suppress(_lib.Error):  # The job is ending, and nobody can catch this here.
                _lib.call("keel_binding_break", job.handle)
    finally:
        protected.close()
        if job.pid == os.getpid():
            library.keel_binding_abandon(job.handle)


def steps(
    total: int | None = None, *, state: Mapping[str, Stateful | Replicated], start: int = 0
) -> Iterator[Step]:
    """Loop over the steps from `start` to `total - 1`, or until `step.stop()`, and survive faults.

    After each step, `state` and the random generators of torch, numpy and Python are saved. After a fault
    they are put back and the loop goes on from there. Put all of the loop's body inside `with step:`.
    """
    _protected.check(state)
    end = _lib.FOREVER if total is None else operator.index(total)
    if not (0 <= operator.index(start) < _lib.FOREVER and 0 <= end <= _lib.FOREVER):
        raise ValueError(f"steps are counted from 0: start={start} and total={total} make no sense")
    return _loop(dict(state), start, end)
