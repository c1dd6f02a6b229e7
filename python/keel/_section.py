"""Long work that a rank declares, so as not to be taken for stuck."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta

from keel import _job, _lib

_NEVER = 2**63 - 1
_open: list[tuple[str, int]] = []


def _publish() -> None:
    name = _open[-1][0] if _open else ""
    until = max((until for _, until in _open), default=time.monotonic_ns())
    _lib.library().keel_binding_set_section(_job.current().handle, name.encode(errors="replace"), until)


@contextlib.contextmanager
def section(name: str, timeout: float | timedelta | None = None) -> Iterator[None]:
    """Declare long work on this rank. A recovery waits for it: for `timeout` seconds, or without limit."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not seconds > 0:
        raise ValueError(f"the timeout of section {name!r} must be positive, not {timeout}")
    until = _NEVER if seconds is None else int(min(time.monotonic_ns() + seconds * 1e9, _NEVER))
    _open.append(entry := (str(name), until))
    try:
        _publish()
        yield
    finally:
        _open.remove(entry)
        _publish()
