"""Finds out that this rank's device hangs.

A host runs ahead of its device. So once all ranks have announced a call, the board shows no wait, although
the other ranks' kernels may be waiting for one that never starts.
"""

import collections
import contextlib
import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keel import _job, _lib

Mark = Callable[[], bool]
"""Tells whether the device has come to some point."""


class _Call(NamedTuple):
    device: torch.device
    since: float
    patience: float
    is_reached: Mark
    has_ended: Mark


def patience(timeout: timedelta) -> float:
    """In seconds, for a group with this timeout."""
    if not _job.has_agent() or not _lib.setting("stuck-detection"):
        return math.inf
    nanoseconds = _lib.setting("stuck-after")
    return timeout.total_seconds() if nanoseconds < 0 else nanoseconds / 1e9


def mark(device: torch.device) -> Mark:
    """The end of all that the current stream has been given so far."""
    event = torch.get_device_module(device).current_stream(device).record_event()
    return event.query  # type: ignore[no-any-return]


def _end_of(work: Any, device: torch.device) -> Mark | None:
    """Unlike the Work, this keeps no tensor alive. A call without a Work runs on the current stream."""
    try:
        return mark(device) if work is None else work.get_future_result().done
    except (AttributeError, RuntimeError):
        return None


class Progress:
    """One step's calls to the libraries, oldest first."""

    def __init__(self) -> None:
        self._calls: collections.deque[_Call] = collections.deque()
        self._is_whole = True
        self._held_since: float | None = None

    def add(
        self,
        device: torch.device,
        patience: float,
        is_reached: Mark,
        work: dist.Work | None,
    ) -> None:
        has_ended = _end_of(work, device) if self._is_whole else None
        if has_ended is None:  # A later call that is not reached may be waiting for this one.
            self._is_whole = False
        else:
            self._calls.append(_Call(device, time.monotonic(), patience, is_reached, has_ended))

    def _oldest_unended(self) -> _Call | None:
        """Young calls are left alone: a query from another thread would spoil the capture of a CUDA graph."""
        while self._calls and time.monotonic() - (call := self._calls[0]).since > call.patience / 10:
            torch.get_device_module(call.device).set_device(call.device)
            if not call.has_ended():
                return call
            self._calls.popleft()
            self._held_since = None
        return None

    def look(self) -> None:
        """A device that has ended all earlier calls, and does not come to the next, waits for no other."""
        with contextlib.suppress(RuntimeError):  # The script gets the device's errors too.
            call = self._oldest_unended()
            if call is None or call.is_reached():
                self._held_since = None
            elif self._held_since is None:
                self._held_since = time.monotonic()
            elif time.monotonic() - self._held_since >= call.patience:
                text = (
                    f"{call.device} has kept its next collective or message waiting for {call.patience:g} s"
                )
                _lib.library().keel_binding_report_stuck(_job.current().handle, text.encode())
