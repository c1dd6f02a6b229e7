"""What a rank sees of its agent, and tells it. src/agent/custody.c has the other side."""

import ctypes
import enum
import json
from typing import Any

from keel import _job, _lib, _store

INFO, WARNING, ERROR = 1, 2, 3
_ROLL = "keel/roll"


class Strategy(enum.StrEnum):
    NONE = "none"
    RETRY = "retry"
    RECOVER = "recover"
    MIGRATE = "migrate"
    DOWNGRADE = "downgrade"
    UPGRADE = "upgrade"
    DUMP = "dump"


class Outlook(ctypes.Structure):
    """A struct keel_outlook. The epoch is 0 once the job is ending."""

    _fields_ = (
        ("epoch", ctypes.c_uint32),
        ("store_changes", ctypes.c_uint32),
        ("halt", ctypes.c_uint32),
        ("signals", ctypes.c_uint32),
        ("strategy", ctypes.c_char_p),
    )


def look() -> Outlook:
    outlook = Outlook()
    _lib.library().keel_binding_look(_job.current().handle, ctypes.byref(outlook))
    return outlook


def await_change(seen: Outlook, seconds: float) -> Outlook:
    """May return early. The epoch is also 0 if the agent has died."""
    outlook = Outlook.from_buffer_copy(seen)
    _lib.library().keel_binding_await_change(
        _job.current().handle, ctypes.byref(outlook), int(seconds * 1000)
    )
    return outlook


def tell(what: str, **fields: object) -> Any:
    answer = ctypes.create_string_buffer(512)
    request = json.dumps({"what": what, **fields}).encode()
    _lib.call("keel_binding_custody", _job.current().handle, request, answer, len(answer))
    return json.loads(answer.value)


def log(level: int, text: str) -> None:
    _lib.library().keel_binding_log(level, text.encode(errors="replace"))


def read(key: str) -> str:
    return _store.ask(_store.Op.GET, key)[1].decode()


def append(key: str, line: str) -> None:
    _store.ask(_store.Op.APPEND, key, f"{line}\n".encode())


def sign_roll(mark: str) -> None:
    append(_ROLL, f"{mark}{_job.current().rank}")


class Roll:
    """Who is there. A rank signs with + or leaves with -; agents add - at a death, ! at a memory error."""

    def __init__(self) -> None:
        self.present: set[int] = set()
        self.spoiled: set[int] = set()
        self.manager: int | None = None  # the rank that has signed with *, as it hosts the manager
        for line in read(_ROLL).split():
            mark, rank = line[0], int(line[1:])
            if mark == "+":
                self.present.add(rank)
                self.spoiled.discard(rank)
            elif mark == "-":
                self.present.discard(rank)
            elif mark == "!":
                self.spoiled.add(rank)
            else:
                self.manager = rank
