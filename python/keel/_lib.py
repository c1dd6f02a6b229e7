"""libkeel through ctypes: include/keel/keel.h, and the headers in src/job that declare keel_binding_*."""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

OK, DONE, PENDING, SAVE, LOAD = range(5)
EINVAL, EPEER = -1, -4
FOREVER = 2**64 - 1
OWN, REPLICATED = 0, 1

# Python handles signals only between calls into the library, so no wait stays in there for longer.
WAIT_SLICE_MS = 100

RELEASE = "0.1.0"
_SONAME = "libkeel.so.0"


class Error(RuntimeError):
    """A failure that Keel reports. Inside `with step:`, one caused by another rank's fault is swallowed.

    `code` is a negative value of `enum keel_status` in keel.h.
    """

    code: int

    def __init__(self, message: str, code: int = EINVAL) -> None:
        super().__init__(message)
        self.code = code


class Failure(ctypes.Structure):
    _fields_ = (("code", c_int), ("text", ctypes.c_char * 1020))


_P = c_void_p
# The arguments of the functions that return a status, less the error at their end.
_FALLIBLE: dict[str, list[Any]] = {
    "keel_join": [_P],
    "keel_binding_foreign_join": [c_int, c_int, _P],
    "keel_on": [_P, c_int, _P, _P],
    "keel_group_create": [_P, _P, c_int, _P],
    "keel_binding_announcer_create": [_P, _P, c_int, c_bool, _P],
    "keel_report_error": [_P, c_int, c_char_p],
    "keel_wait": [_P, c_int],
    "keel_barrier": [_P, _P],
    "keel_broadcast": [_P, _P, c_size_t, c_int, c_int, _P],
    "keel_reduce": [_P, _P, _P, c_size_t, c_int, c_int, c_int, _P],
    "keel_allreduce": [_P, _P, _P, c_size_t, c_int, c_int, _P],
    "keel_allgather": [_P, _P, _P, c_size_t, c_int, _P],
    "keel_allgatherv": [_P, _P, _P, _P, c_int, _P],
    "keel_reduce_scatter": [_P, _P, _P, c_size_t, c_int, c_int, _P],
    "keel_reduce_scatterv": [_P, _P, _P, _P, c_int, c_int, _P],
    "keel_alltoallv": [_P, _P, _P, _P, _P, c_int, _P],
    "keel_gather": [_P, _P, _P, c_size_t, c_int, c_int, _P],
    "keel_scatter": [_P, _P, _P, c_size_t, c_int, c_int, _P],
    "keel_send": [_P, _P, c_size_t, c_int, c_int, c_int, _P],
    "keel_recv": [_P, _P, c_size_t, c_int, c_int, c_int, _P],
    "keel_binding_advance": [_P, c_uint64, c_uint64, _P],
    "keel_binding_set_regions": [_P, c_size_t, c_char_p, _P],
    "keel_binding_scope": [_P, _P, c_int, _P],
    "keel_binding_read": [_P, _P],
    "keel_binding_refuse_saved": [_P, c_char_p],
    "keel_binding_break": [_P],
    "keel_binding_check": [_P],
    "keel_binding_check_as_collective": [_P],
    "keel_binding_custody": [_P, c_char_p, _P, c_size_t],
    "keel_binding_setting": [c_char_p, _P],
    "keel_binding_store": [_P, c_int, c_char_p, c_char_p, c_size_t, _P, _P, _P],
    "keel_binding_store_await": [_P, _P, c_int],
}
_PLAIN: dict[str, tuple[Any, list[Any]]] = {
    "keel_world": (_P, [_P]),
    "keel_rank": (c_int, [_P]),
    "keel_size": (c_int, [_P]),
    "keel_is_replacement": (c_bool, [_P]),
    "keel_step_repeated": (c_bool, [_P]),
    "keel_stop": (None, [_P]),
    "keel_group_destroy": (None, [_P]),
    "keel_binding_saved_count": (c_size_t, [_P]),
    "keel_binding_saved_scope": (ctypes.c_uint32, [_P, c_size_t]),
    "keel_binding_saved_origin": (c_char_p, [_P]),
    "keel_binding_saved_is_borrowed": (c_bool, [_P]),
    "keel_binding_saved_size": (c_size_t, [_P, c_size_t]),
    "keel_binding_end_callbacks": (None, [_P]),
    "keel_binding_abandon": (None, [_P]),
    "keel_binding_has_agent": (c_bool, []),
    "keel_binding_will_protect": (None, [_P]),
    "keel_binding_set_timeout": (None, [_P, c_int64]),
    "keel_binding_set_section": (None, [_P, c_char_p, c_int64]),
    "keel_binding_use_faulthandler": (None, [_P, c_int, c_int]),
    "keel_binding_report_stuck": (None, [_P, c_char_p]),
    "keel_binding_set_foreign": (None, [_P]),
    "keel_binding_set_drifted": (None, [_P]),
    "keel_binding_date_code": (c_int64, [_P, c_int64]),
    "keel_binding_calls": (c_uint64, [_P]),
    "keel_binding_replaying": (c_bool, [_P]),
    "keel_binding_is_before_loop": (c_bool, [_P]),
    "keel_binding_is_in_step": (c_bool, [_P]),
    "keel_binding_epoch": (ctypes.c_uint32, [_P, ctypes.c_uint32, c_int]),
    "keel_binding_free": (None, [_P]),
    "keel_binding_look": (None, [_P, _P]),
    "keel_binding_await_change": (None, [_P, _P, c_int]),
    "keel_binding_note_steps": (None, [_P, c_uint64]),
    "keel_binding_steps_reached": (c_uint64, [_P]),
    "keel_binding_catch_signals": (None, [_P]),
    "keel_binding_set_bracket": (None, [_P]),
    "keel_binding_foreign_group": (c_uint64, [_P, c_char_p, _P, c_int]),
    "keel_binding_foreign_begin": (c_uint64, [_P, c_uint64, c_int, c_int, c_int, c_int, c_uint64, c_int]),
    "keel_binding_foreign_end": (None, [_P, c_uint64, c_bool]),
    "keel_binding_foreign_intend": (None, [_P, c_uint64, c_int, c_int, c_int, c_int, c_uint64]),
    "keel_binding_foreign_block": (None, [_P, c_int, c_int, c_int]),
    "keel_binding_foreign_unblock": (None, [_P, c_bool]),
    "keel_binding_foreign_worlds": (ctypes.c_uint32, [_P, ctypes.c_uint32]),
    "keel_binding_log": (None, [c_int, c_char_p]),
}


def _locate() -> str:
    """A wheel's own library, else the checkout's, else the system's."""
    package = Path(__file__).parent
    places = package / "lib" / _SONAME, package.resolve().parent.parent / "build/lib" / _SONAME
    return os.environ.get("KEEL_LIBRARY") or next((str(path) for path in places if path.exists()), _SONAME)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(_locate())
    except OSError as error:
        advice = "install what it needs, run `make` in a checkout, or set KEEL_LIBRARY to its path"
        raise Error(f"cannot load libkeel: {error}; {advice}") from None
    loaded.keel_version.restype = c_char_p
    if (found := loaded.keel_version().decode()) != RELEASE:  # keel_binding_* may differ between any two.
        raise Error(f"this package is Keel {RELEASE}, and cannot use {_locate()}, which is Keel {found}")
    signatures = {name: (c_int, [*arguments, _P]) for name, arguments in _FALLIBLE.items()} | _PLAIN
    for name, (result, arguments) in signatures.items():
        if not (function := getattr(loaded, name, None)):
            raise Error(f"{_locate()} was built from other sources, and lacks {name}; run `make` again")
        function.restype, function.argtypes = result, arguments
    return loaded


def call(name: str, *arguments: object) -> int:
    """Call a function that can fail. Returns its status, unless that is an error."""
    failure = Failure()
    status: int = getattr(library(), name)(*arguments, ctypes.byref(failure))
    if status < 0:
        raise Error(failure.text.decode(errors="replace"), status)
    return status


def setting(name: str) -> int:
    """A switch, a size, or a duration in nanoseconds; -1 for auto."""
    value = c_int64()
    call("keel_binding_setting", name.encode(), ctypes.byref(value))
    return value.value
