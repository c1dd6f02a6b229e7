"""An operation in progress, as torch.distributed and DistributedDataParallel expect one."""

import contextlib
import ctypes
import math
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from keel import _lib

# The library uses an operation's tensors until it ends, even if the script has dropped the Work.
_unfinished: dict["Work", None] = {}


class Work(dist.Work):
    def __init__(
        self,
        request: ctypes.c_void_p | None,
        outputs: list[torch.Tensor],
        buffers: object = None,
        unpack: Callable[[], object] | None = None,
        completer: "Completer | None" = None,
    ) -> None:
        """`buffers` is kept alive until the operation ends; `unpack` then moves its result to `outputs`."""
        super().__init__()
        self._request = request
        self._outputs = outputs
        self._buffers = buffers
        self._unpack = unpack
        self._completer = completer
        self._error: _lib.Error | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        self._waiting = threading.Lock()
        if request:
            _unfinished[self] = None

    def poll(self, timeout_ms: int) -> bool:
        """Whether the operation has ended, well or not."""
        if not self._waiting.acquire(timeout=timeout_ms / 1000):
            return False
        try:
            if self._request is not None:
                self._advance(timeout_ms)
            return self._request is None
        finally:
            self._waiting.release()

    def _advance(self, timeout_ms: int) -> None:
        # The library frees a request that has ended. If KeyboardInterrupt comes now, it must not be used again.
        request, self._request = self._request, None
        self._error = _lib.Error("the wait for this operation was interrupted")
        try:
            ended = _lib.call("keel_wait", request, timeout_ms) != _lib.PENDING
        except _lib.Error as error:
            self._error = error.with_traceback(None)
        else:
            self._error = None
            if not ended:
                self._request = request
                return
            if self._unpack:
                with torch.no_grad():
                    self._unpack()
        self._buffers = self._unpack = None
        del _unfinished[self]

    def settle(self) -> None:
        while not self.poll(_lib.WAIT_SLICE_MS):
            pass

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        while not self.poll(_lib.WAIT_SLICE_MS):
            if time.monotonic() >= deadline:
                raise _lib.Error(f"the operation did not end within {timeout}")
        self.result()
        return True

    def is_completed(self) -> bool:
        return self.poll(0)

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        if self._error:
            raise _lib.Error(str(self._error), self._error.code)
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # C++ takes an exception set on a Python future for its value. One raised by a callback is safe.
            self._future = ended.then(lambda _: self.result())
            if self._completer is None or self.poll(0):
                ended.set_result(None)
            else:
                self._completer.add(self, ended)
        return self._future


class Completer:
    """Completes one group's futures, in a thread that starts with the first: nobody else waits for them."""

    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[Work, torch.futures.Future[None]] | None] = queue.Queue()
        self._thread: threading.Thread | None = None

    def add(self, work: Work, ended: torch.futures.Future[None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="keel-futures", daemon=True)
            self._thread.start()
            _completers.append(self)
        self._queue.put((work, ended))

    def _run(self) -> None:
        while item := self._queue.get():
            item[0].settle()
            item[1].set_result(None)
            del item
            self._queue.task_done()

    def join(self) -> None:
        self._queue.join()

    def stop(self) -> None:
        if self._thread is not None:
            _completers.remove(self)
            self._queue.put(None)
            self._thread.join()
            self._thread = None


_completers: list[Completer] = []


def release_oldest() -> None:
    """Let go of an operation that has ended though nobody waited for it."""
    with contextlib.suppress(StopIteration, RuntimeError):  # Another thread may change the dict.
        next(iter(_unfinished)).poll(0)


def settle_all() -> None:
    """Wait until no operation, and no future's callback, can touch a tensor any more."""
    for completer in list(_completers):
        completer.join()
    for work in list(_unfinished):
        work.settle()
