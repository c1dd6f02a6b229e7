"""The application's callbacks, for a job that loops over `keel.torch.steps`."""

import atexit
import ctypes
import traceback
from collections.abc import Callable
from typing import Any, Literal, get_args

from keel import _job, _lib

Occasion = Literal["stop", "clean", "rebuild", "repair", "rollback", "save", "rename", "exit"]

_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(_lib.Failure))
_kept: list[object] = []


def on(occasion: Occasion, callback: Callable[[int | None], object]) -> None:
    """Have `callback(step)` called on that occasion of a recovery or of the job's end. It fails by raising.

    Call this before the loop. docs/faults.md says when each occasion comes, and on which thread.
    """
    if occasion not in get_args(Occasion):
        raise ValueError(f"the occasion must be one of {', '.join(get_args(Occasion))}, not {occasion!r}")
    if not callable(callback):
        raise TypeError(f"the {occasion} callback must be callable, not {callback!r}")
    job = _job.current()

    def call(_: object, step: int, failure: Any) -> int:
        try:
            callback(None if step == _lib.FOREVER else step)
        except BaseException as error:
            if not (isinstance(error, _lib.Error) and error.code == _lib.EPEER):
                traceback.print_exc()
            failure.contents.text = f"it raised {error!r:.500}".encode(errors="replace")[:1000]
            return 1
        return 0

    if not _kept:  # Keel's thread must not call into an interpreter that is shutting down.
        atexit.register(_lib.library().keel_binding_end_callbacks, job.handle)
    _kept.append(_Callback(call))
    _lib.call("keel_on", job.handle, get_args(Occasion).index(occasion), _kept[-1], None)
