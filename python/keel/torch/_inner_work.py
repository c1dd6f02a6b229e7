"""An operation that an inner backend carries out."""

import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from keel import _lib
from keel.torch._connection import MESSAGES, Connection
from keel.torch._progress import Mark
from keel.torch._tensors import Tensors, copy_back, is_plain, tensors_in
from keel.torch._work import Work


def _as_plain(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """NCCL refuses other layouts, and Gloo misreads some."""
    if isinstance(value, list):
        return [_as_plain(item, copies) for item in value]
    if not isinstance(value, torch.Tensor) or is_plain(value):
        return value
    copies.append((value, value.detach().resolve_conj().resolve_neg().contiguous()))
    return copies[-1][1]


class InnerWork(dist.Work):
    """It has ended once all ranks have announced it and the library is done. As ever on a device, waiting
    for it makes the current stream wait, and not the host."""

    def __init__(
        self, connection: Connection, name: str, arguments: tuple[Any, ...], announced: list[Work]
    ) -> None:
        super().__init__()
        self._connection, self._name, self._announced = connection, name, announced
        self.is_message = name in MESSAGES
        self._outputs = tensors_in(arguments[0])
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._arguments = (
            _as_plain(arguments[0], [] if name == "send" else self._copies),
            *_as_plain(list(arguments[1:]), []),
        )
        self._launched: dist.Work | None = None
        self._mark: Mark | None = None
        self._lock = threading.RLock()
        self._delivers_by_future = False
        self._error: _lib.Error | None = None
        self._future: torch.futures.Future[Tensors] | None = None

    def launch(self, *, grouped: bool = False) -> None:
        """`grouped`: the library will give one Work for several, to be passed to `follow`."""
        connection = self._connection
        if not grouped:
            self._sweep()
        self._mark = connection.mark()
        launched = connection.call(self._name, *self._arguments)
        if not grouped:
            self.follow(launched)

    def follow(self, launched: dist.Work | None) -> None:
        self._launched = launched
        self._connection.note(self._mark, launched)
        self._connection.pending[self] = None

    def _sweep(self) -> None:
        """Let go of earlier operations that have ended though nobody waited for them."""
        for work in list(self._connection.pending)[:2]:
            if not work._copies:
                work.is_completed()

    def settle(self) -> None:
        """Unlike `wait`, this waits for the library even after a fault, which will have aborted that."""
        for announcement in self._announced:
            announcement.settle()
        with self._lock:
            self._forget_if_closed()
            if self._launched is not None and not self._error:
                try:
                    self._launched.wait()
                    if self._future and self._delivers_by_future:
                        self._future.wait()
                except RuntimeError as error:
                    self._note_failure(error)
            self._connection.pending.pop(self, None)
            self._deliver()

    def _forget_if_closed(self) -> None:
        """NCCL's Work points to its backend, and does not keep that alive."""
        if self._connection.backend is None:
            self._launched = None

    def _note_failure(self, cause: Exception) -> None:
        try:
            self._connection.fail(cause)
        except _lib.Error as error:
            self._error = _lib.Error(str(error), error.code)

    def _deliver(self) -> None:
        copies, self._copies = self._copies, []
        if copies and not self._error:
            try:
                copy_back(copies)
            except RuntimeError as error:
                self._error = _lib.Error(str(error))

    def _checked_outputs(self) -> Tensors:
        if self._error:
            raise _lib.Error(str(self._error), self._error.code)
        return self._outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        began = time.monotonic()
        for announcement in self._announced:
            announcement.wait(timeout)
        # A library would take a wait that times out for a failure.
        while timeout and not self.is_completed():
            if time.monotonic() - began >= timeout.total_seconds():
                raise _lib.Error(f"the operation did not end within {timeout}")
            time.sleep(0.001)
        self.settle()
        self._checked_outputs()
        return True

    def is_completed(self) -> bool:
        if not all([announcement.is_completed() for announcement in self._announced]):
            return False
        self._forget_if_closed()
        is_over = self._launched is None or self._error or self._launched.is_completed()
        if is_over and self in self._connection.pending:
            self.settle()
        return bool(is_over)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return next(filter(None, [*(work.exception() for work in self._announced), self._error]), None)

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Tensors]:
        if self._future is None and self._launched is None:
            announced = self._announced[-1] if self._announced else Work(None, [])
            self._future = announced.get_future().then(lambda _: self.result())
        elif self._future is None and self._launched is not None:
            if self._announced:
                self._announced[-1].get_future()  # A thread then waits where the board shows it.
            # A future of the library's knows its streams, and passes them on.
            self._future = self._launched.get_future().then(self._pass_on)
        assert self._future is not None
        return self._future

    def _pass_on(self, ended: torch.futures.Future[Any]) -> Tensors:
        """This must not wait for the library's Work, which may end only after its future's callbacks."""
        try:
            ended.value()
        except RuntimeError as error:
            self._note_failure(error)
        self._delivers_by_future = bool(self._copies)  # On a device, a callback has a stream of its own.
        self._deliver()
        return self._checked_outputs()
