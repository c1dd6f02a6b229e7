"""This rank's ledger (src/job/foreign.h), and the calls in it that have yet to end.

Ends are polled for. A callback would take the GIL on the library's own threads, which can deadlock them or
crash the exit. What is kept of a collective is the future of its result, which holds no tensor and needs no
CUDA call.
"""

import _thread
import contextlib
import ctypes
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from .. import _lib, _stacks

Call = tuple[int, int, int, int, int]
"""Kind, type, reduction, root and count."""
SETUP = 22
"""KEEL_CALL_SETUP"""
_PERIOD = 0.05
_MOST_PENDING = 4096
_LONG = 0.9
"""Seconds. SHORTEST_TIMEOUT in src/agent/inquest.c."""
_GRACE = timedelta(seconds=1)
"""The library's own timeout comes first: the script may handle it."""


@dataclasses.dataclass(slots=True)
class Intent:
    """A call between its two hooks. The second never comes if the library raises."""

    group: int
    call: Call
    place: tuple[int, int]
    since: float
    lasted: float = 0


@dataclasses.dataclass(slots=True)
class Message:
    work: Any
    ticket: int
    block: tuple[int, int, int]
    awaited_since: float = 0
    """When a wait returned before the message had arrived, as on a GPU."""


def place_of(frame: Any) -> tuple[int, int]:
    return (id(frame), frame.f_lasti) if frame else (0, 0)


class Ledger:
    """Any thread may call. Whichever takes an entry out of a dict ends it."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.job = ctypes.c_void_p()
        _lib.call("keel_binding_foreign_join", rank, size, ctypes.byref(self.job))
        _stacks.offer(self.job)
        self.begin, self.end, self.intend = map(self._bind, ("begin", "end", "intend"))
        self._block, self._unblock = map(self._bind, ("block", "unblock"))
        self.thread = _thread.get_ident()
        self.is_open, self.blocked = True, False
        self.timeout = timedelta()
        self.intents: dict[int, Intent] = {}
        """By thread."""
        self.pending: dict[int, Callable[[], bool | None]] = {}
        """By ticket, what says whether the call has succeeded; None while it goes on."""
        self.messages: dict[int, Message] = {}
        """By the id of their Work; or, once that has been waited for, by their ticket negated."""
        self._lingers = self._failing = False
        self._polling = _thread.allocate_lock()
        _thread.start_new_thread(self._poll, ())

    def _bind(self, name: str) -> Any:
        """These keep the GIL: getting it back from a busy thread takes milliseconds."""
        loose = getattr(_lib.library(), f"keel_binding_foreign_{name}")
        return ctypes.PYFUNCTYPE(loose.restype, *loose.argtypes)((loose.__name__, _lib.library()))

    def open_group(self, name: str, ranks: list[int]) -> int:
        members = (ctypes.c_int * len(ranks))(*ranks)
        handle: int = _lib.library().keel_binding_foreign_group(self.job, name.encode(), members, len(ranks))
        return handle

    def open_beside(self, handle: int, ranks: list[int]) -> int:
        """A second group of the same members. A handle's last byte differs between them."""
        return self.open_group(f"beside {handle >> 8}", ranks)

    def count_worlds(self, more: int) -> int:
        worlds: int = _lib.library().keel_binding_foreign_worlds(self.job, more)
        return worlds

    def allow(self, timeout: object) -> None:
        if isinstance(timeout, timedelta) and timeout > self.timeout:
            self.timeout = timeout
            seconds = timeout.total_seconds() + _GRACE.total_seconds()
            _lib.library().keel_binding_set_timeout(self.job, min(int(seconds * 1e9), 2**62))

    def block(self, kind: int, peer: int = -1, tag: int = 0) -> None:
        self.blocked = True
        self._block(self.job, kind, peer, tag)

    def unblock(self, failed: bool = False) -> None:
        self.blocked = False
        self._failing |= failed
        self._unblock(self.job, failed)

    @contextlib.contextmanager
    def calling(self, handle: int, kind: int, timeout: object) -> Iterator[None]:
        """Around a call that has no tensors and no Work, and returns when it has ended."""
        self.allow(timeout)
        ticket, failed = self.begin(self.job, handle, kind, 0, 0, 0, 0, 0), True
        try:
            with Blocked(self, (kind,)):
                yield
            failed = False
        finally:
            self.end(self.job, ticket, failed)

    def finish(self, ticket: int, failed: bool = False) -> None:
        if self.pending.pop(ticket, None):
            self._failing = failed
            self.end(self.job, ticket, failed)
            if failed and self.blocked:  # DDP's wait has no end but this.
                self.unblock(failed)

    def sweep(self, thorough: bool = False) -> None:
        """Calls mostly end in order, so only a thorough sweep looks past a few that have not."""
        patience = len(self.pending) if thorough else 4
        for ticket, outcome in list(self.pending.items()):
            if (succeeded := outcome()) is not None or len(self.pending) > _MOST_PENDING:
                self.finish(ticket, succeeded is False)
            elif (patience := patience - 1) == 0:
                return

    def _sweep_intents(self) -> None:
        intents = [item for item in list(self.intents.items()) if time.monotonic() - item[1].since > _PERIOD]
        frames = sys._current_frames() if intents else {}
        for thread, intent in intents:
            if _is_at(frames.get(thread), intent.place):
                intent.lasted = time.monotonic() - intent.since
            elif intent.place != place_of(None) and self.intents.get(thread) is intent:
                self.withdraw(thread)

    def withdraw(self, thread: int) -> None:
        """A call that was refused at once has not been made. One that was given up after a wait has."""
        if (intent := self.intents.pop(thread, None)) is None:
            return
        if intent.lasted < _LONG:
            self.intend(self.job, intent.group, -1, 0, 0, 0, 0)
        else:
            self.end(self.job, self.begin(self.job, intent.group, *intent.call, 0), True)

    def _sweep_messages(self) -> None:
        late = None
        for key, message in list(self.messages.items()):
            # If the script has let go of the Work, its tensor must not live on.
            if not message.awaited_since and sys.getrefcount(message.work) <= 2:
                self.finish(message.ticket)
            if message.ticket not in self.pending:
                self.messages.pop(key, None)
            elif message.awaited_since and time.monotonic() - message.awaited_since > _LONG:
                late = late or message
        if not self.blocked and late:
            self._block(self.job, *late.block)
        elif not self.blocked and self._lingers:
            self._unblock(self.job, False)
        self._lingers = late is not None

    def _poll(self) -> None:
        while self.is_open:
            time.sleep(_PERIOD)
            with self._polling, contextlib.suppress(Exception):
                if self.is_open:
                    self.sweep(thorough=True)
                    self._sweep_intents()
                    self._sweep_messages()

    def abandon(self) -> None:
        """End all calls. A wait may raise before the future of its call says that it has failed."""
        failing = self._failing or self.blocked
        self.sweep(thorough=True)
        for ticket in list(self.pending):
            self.finish(ticket, failing or self._failing)
        for thread in list(self.intents):
            self.withdraw(thread)
        self.unblock()
        self.messages.clear()

    def close(self) -> None:
        with self._polling:
            self.is_open = False
            self.abandon()


class Blocked:
    """Only the waits of the thread that made the first group count: another may listen for ever."""

    def __init__(self, ledger: Ledger, block: tuple[int, ...]) -> None:
        self._ledger = ledger if ledger.is_open and _thread.get_ident() == ledger.thread else None
        self._block = block

    def __enter__(self) -> None:
        if self._ledger:
            self._ledger.block(*self._block)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._ledger:
            self._ledger.sweep()
            self._ledger.unblock(isinstance(error, RuntimeError))


def _is_at(frame: Any, place: tuple[int, int]) -> bool:
    """Whether a thread is still inside the call that it made there."""
    while frame and place_of(frame) != place:
        frame = frame.f_back
    return bool(frame)
