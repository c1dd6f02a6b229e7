"""Gloo with an abort, as NCCL has.

Shutting down its sockets ends most waits, but one for a message that is half sent or received lasts until
Gloo's timeout, and the operations behind it run then. So Gloo works on copies, and can be left behind.
"""

import atexit
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from keel import _gloo
from keel.torch._tensors import Tensors, copy_back, tensors_in

_WAITER = "keel-gloo"
_ABORTED = "its communicator has been aborted"
_SECONDS_TO_END = 0.5


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _Work:
    """Ends with Gloo's operation or at the abort, whichever is first."""

    def __init__(self, outputs: Tensors, device: torch.device) -> None:
        self._outputs, self._device = outputs, device
        self._lock, self._is_decided = threading.Lock(), False
        self._failure: str | None = None
        self._ended = threading.Event()
        self._future: torch.futures.Future[None] = torch.futures.Future(
            devices=[] if device.type == "cpu" else [device]
        )

    def end(self, results: Tensors, failure: str | None = None) -> None:
        with self._lock:
            if self._is_decided:
                return
            self._is_decided, self._failure = True, failure
            try:
                if not failure:
                    copy_back(list(zip(self._outputs, results, strict=True)))
                    if self._device.type != "cpu":
                        torch.get_device_module(self._device).current_stream(self._device).synchronize()
            except RuntimeError as error:
                self._failure = str(error)
        self._future.set_result(None)
        self._ended.set()

    def _result(self) -> Tensors:
        if self._failure:
            raise RuntimeError(self._failure)
        return self._outputs

    def wait(self) -> None:
        self._ended.wait()
        self._result()

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def get_future(self) -> torch.futures.Future[Tensors]:
        return self._future.then(lambda _: self._result())


class AbortableGloo:
    """Has the operations of the backend that it wraps."""

    supports_coalescing = False

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device
        self._lock, self._is_closed = threading.Lock(), False
        self._waiters: dict[_Work, threading.Thread] = {}

    def __getattr__(self, name: str) -> Callable[..., _Work]:
        return functools.partial(self._launch, name)

    def _launch(self, name: str, *arguments: Any) -> _Work:
        copies = _copied(list(arguments))
        outputs, results = ([], []) if name == "send" else (tensors_in(arguments[0]), tensors_in(copies[0]))
        work = _Work(outputs, self._device)
        with self._lock:
            if self._is_closed:
                raise dist.DistBackendError(_ABORTED)
            try:
                launched = getattr(self._backend, name)(*copies)
            except RuntimeError as error:
                if name in ("send", "recv"):  # Only these touch a connection at once.
                    raise dist.DistNetworkError(str(error)) from None
                raise
            # Gloo ends messages and some collectives only inside a wait.
            waiter = threading.Thread(None, self._await, _WAITER, (work, launched, results), daemon=True)
            self._waiters[work] = waiter
            waiter.start()
        return work

    def _await(self, work: _Work, launched: dist.Work, results: Tensors) -> None:
        """Its `self` keeps the backend alive, whose destructor would wait for the operation."""
        try:
            with torch.inference_mode():  # A wait may write to copies that were made in this mode.
                launched.wait()
        except Exception as error:
            work.end([], str(error) or repr(error))
        else:
            work.end(results)
        with self._lock:
            del self._waiters[work]

    def _close(self) -> list[threading.Thread]:
        """Returns the threads that still wait in Gloo."""
        with self._lock:
            self._is_closed, waiters = True, dict(self._waiters)
        unended = [waiter for work, waiter in waiters.items() if not work.is_completed()]
        # Each in a thread of its own, since the callback of one may wait for another.
        enders = [threading.Thread(None, work.end, _WAITER, ([], _ABORTED), daemon=True) for work in waiters]
        for ender in enders:
            ender.start()
        for ender in enders:
            ender.join()
        return unended

    def shutdown(self) -> None:
        """Leaves the sockets alone, as other groups go on."""
        self._close()

    def abort(self) -> None:
        _release(self._close())


def _release(waiters: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_END
    for waiter in waiters:
        while waiter.is_alive() and time.monotonic() < deadline:
            _gloo.abort()  # It may miss a busy thread's sockets, and so is repeated.
            waiter.join(_SECONDS_TO_END / 5)


@atexit.register
def _release_all() -> None:
    """A thread that comes back from PyTorch while Python ends would abort the process."""
    _release([thread for thread in threading.enumerate() if thread.name == _WAITER])
