"""An operation in progress, as torch.distributed and DistributedDataParallel expect one."""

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


class Work(dist.Work):
    def __init__(
        self,
        request: ctypes.c_void_p | None,
        outputs: list[torch.Tensor],
        buffers: object = None,
        unpack: Callable[[], object] | None = None,
        lane: "Lane | None" = None,
    ) -> None:
        """`buffers` is kept alive until the operation ends; `unpack` then moves its result to `outputs`."""
        super().__init__()
        self._request = request
        self.outputs = outputs
        self._buffers = buffers
        self._unpack = unpack
        self._lane = lane
        self._error: _lib.Error | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        self._waiting = threading.Lock()
        if lane:
            lane.hold(self)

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
        # The library frees a request that has ended, so after a KeyboardInterrupt it must not be used.
        request, self._request = self._request, None
        self._error = _lib.Error("the wait for this operation was interrupted")
        try:
            if _lib.call("keel_wait", request, timeout_ms) == _lib.PENDING:
                self._request, self._error = request, None
                return
            self._deliver()
            self._error = None
        except RuntimeError as error:
            self._error = _lib.Error(str(error), getattr(error, "code", _lib.EINVAL))
        self._buffers = self._unpack = None
        if self._lane:
            self._lane.release(self)

    def _deliver(self) -> None:
        if self._lane:
            self._lane.settle_before(self)
        if self._unpack:
            self._unpack()

    def settle(self) -> None:
        while not self.poll(_lib.WAIT_SLICE_MS):
            pass

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        while not self.poll(math.ceil(min(_lib.WAIT_SLICE_MS, max(deadline - time.monotonic(), 0) * 1000))):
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
        self.settle()
        if self._error:
            raise _lib.Error(str(self._error), self._error.code)
        return self.outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # C++ takes an exception set on a Python future for its value. One raised by a callback is safe.
            self._future = ended.then(lambda _: self.result())
            if self._lane is None or self.poll(0):
                ended.set_result(None)
            else:
                self._lane.complete_later(self, ended)
        return self._future


def finish(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


class Batch(dist.Work):
    """The operations of a coalescing block. There is nothing to wait for until the block has ended."""

    def __init__(self) -> None:
        super().__init__()
        self.works: list[dist.Work] = []
        self.is_open = True

    def add(self, work: dist.Work | None) -> "Batch":
        self.works += [work] if work else []
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.is_open or all([work.wait(timeout or timedelta()) for work in self.works])

    def is_completed(self) -> bool:
        return not self.is_open and all([work.is_completed() for work in self.works])

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self.works for tensor in work.result()]

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        futures = [work.get_future() for work in self.works]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(lambda _: self.result())


_COMPLETER = "keel-futures"
_Futures = queue.Queue[tuple[Work, torch.futures.Future[None]] | None]


def _complete_next(futures: _Futures) -> bool:
    if not (item := futures.get()):
        return False
    item[0].settle()
    item[1].set_result(None)
    del item
    futures.task_done()
    return True


class Lane:
    """One group's unfinished collectives, which end in order, or its unfinished messages, which need not."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        # The library uses an operation's tensors until it ends, even if the script has dropped the Work.
        self._held: dict[Work, None] = {}
        self._sweep_at = 1
        self._futures: _Futures = queue.Queue()
        self._futures_apart: _Futures = queue.Queue()  # Each has a thread of its own.
        self._thread: threading.Thread | None = None
        _lanes.append(self)

    def hold(self, work: Work) -> None:
        self._held[work] = None

    def release(self, work: Work) -> None:
        del self._held[work]

    def ends_soon(self, request: ctypes.c_void_p, buffers: object) -> bool:
        """Wait a little for a blocking operation, which mostly spares it a Work. Raises if it has failed."""
        if self._held:  # Earlier results are delivered first.
            return False
        try:
            return _lib.call("keel_wait", request, _lib.WAIT_SLICE_MS) != _lib.PENDING
        except _lib.Error:
            raise
        except BaseException:
            _interrupted.append(buffers)
            raise

    def sweep(self) -> None:
        """Let go of operations that have ended though nobody waited for them, at a constant cost a call."""
        if len(self._held) >= self._sweep_at:
            for work in list(self._held):
                work.poll(0)
            self._sweep_at = 2 * len(self._held) + 1

    def settle_before(self, ended: Work) -> None:
        """Scripts wait for the last collective, or for a barrier, and then read the earlier results."""
        for work in list(self._held) if self._ordered else ():
            if work is ended:
                return
            work.settle()

    def settle_futures(self) -> None:
        self._futures.join()
        self._futures_apart.join()

    def settle_operations(self) -> None:
        for work in list(self._held):
            work.settle()

    def complete_later(self, work: Work, ended: torch.futures.Future[None]) -> None:
        """Nobody else waits for the operation behind a future, so a thread does, from the first on."""
        # A message must not wait its turn, nor a future that a callback asks for, and may wait for.
        if not self._ordered or threading.current_thread().name == _COMPLETER:
            threading.Thread(None, _complete_next, _COMPLETER, (self._futures_apart,), daemon=True).start()
            self._futures_apart.put((work, ended))
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._complete, name=_COMPLETER, daemon=True)
            self._thread.start()
        self._futures.put((work, ended))

    def _complete(self) -> None:
        while _complete_next(self._futures):
            pass

    def close(self) -> None:
        """Call this once the group is destroyed, which has ended every operation."""
        _lanes.remove(self)
        self.settle_operations()
        self._futures_apart.join()
        if self._thread is not None:
            self._futures.put(None)
            self._thread.join()


_lanes: list[Lane] = []
_interrupted: list[object] = []  # Buffers that the library may still be using.


def settle_all() -> None:
    """Wait until no operation, and no future's callback, can touch a tensor any more."""
    for lane in list(_lanes):
        lane.settle_futures()
    for lane in list(_lanes):
        lane.settle_operations()
