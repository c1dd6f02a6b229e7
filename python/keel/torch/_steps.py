"""PyTorch's part in the loop over steps."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from keel import _job, _lib, _loop
from keel.torch import _backend, _data, _protected
from keel.torch._state import Replicated, Stateful

_DATA = "data="  # Its name among the entries of the state.


class Step(_loop.Step):
    """One step, and as a context manager its transaction: another rank's fault ends the block quietly."""

    batch: Any
    """With `data=`, this step's batch."""
    epoch: int
    """With `data=`, the epoch that the batch is from, on this rank."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            hint = ": pass data= to keel.torch.steps" if name in ("batch", "epoch") else ""
            raise AttributeError(f"the step has no {name!r}{hint}")


class _Torch:
    def __init__(
        self,
        state: Mapping[str, Stateful | Replicated],
        data: Iterable[Any] | None,
        variables: dict[str, object],
    ) -> None:
        self._state, self._listed = state, dict(state)
        self._feed = feed = None if data is None else _data.Feed(data)
        if feed:
            state = {name: entry for name, entry in state.items() if not feed.covers(entry)} | {_DATA: feed}
        self._protected = _protected.Protected(state, variables)
        variables.clear()  # The script may want to free them.
        self._patches = contextlib.ExitStack()
        self._others = _data.Others(self._patches)

    def settle(self) -> None:
        self._others.set_step(None)
        if _backend.has_foreign_group():
            _lib.library().keel_binding_set_foreign(_job.current().handle)
        _backend.settle_all()

    def save(self) -> None:
        self._protected.save()

    def load(self) -> None:
        self._protected.load()

    def _check_listed(self) -> None:
        """Plain values are let be: a script may add them to save the same dict itself."""
        for name, entry in self._state.items():
            if entry is not self._listed.get(name) and issubclass(type(entry), Stateful | Replicated):
                raise _lib.Error(
                    f"state[{name!r}] was set inside the loop, which a replacement would not know; "
                    "list every entry before the loop, and keep values that change in keel.torch.State"
                )

    def begin_step(self, job: _job.Job, index: int) -> Step | None:
        self._check_listed()
        self._protected.begin_step()
        _backend.begin_step()
        step = Step(job, index)
        with step:
            if self._feed:
                step.batch, step.epoch = self._feed.take(), self._feed.epoch
            self._others.set_step(step)
            return step
        return None

    def close(self) -> None:
        self._patches.close()
        self._protected.close()
        if self._feed:
            self._feed.close()


def _variables_of(frame: types.FrameType) -> dict[str, object]:
    own = frame.f_locals
    variables = {**frame.f_globals, **own}
    # Before Python 3.13 a function's frame keeps that copy, and with it all that the script drops later.
    # A fourth reference is the script's own, from locals().
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict and sys.getrefcount(own) <= 3:
        own.clear()
    return variables


def steps(
    total: int | None = None,
    *,
    state: Mapping[str, Stateful | Replicated],
    start: int = 0,
    data: Iterable[Any] | None = None,
) -> Iterator[Step]:
    """Loop over the steps from `start` to `total - 1`, or until `step.stop()`, and survive faults.

    After each step, `state` and the random generators of torch, numpy and Python are saved. After a fault
    they are put back and the loop goes on from there. Put all of the loop's body inside `with step:`.

    `data` is a loader. Each step gets its next batch as `step.batch`, epoch after epoch.
    """
    _data.check(data, state)
    _protected.check(state)
    variables = _variables_of(sys._getframe(1))
    return _loop.steps(functools.partial(_Torch, state, data, variables), total, start)
