"""Telling that a replacement runs other code than its predecessor did."""

import contextlib
import os
import sys
import time

from keel import _job, _lib


def _own_files() -> list[str]:
    """The script, and its imports from its folder or the working one. Not what libraries generate."""
    folders = {os.path.abspath(folder) for folder in (*sys.path[:1], "")}
    files = []
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(AttributeError):
            file = object.__getattribute__(module, "__dict__").get("__file__")  # This loads no lazy module.
            starts = (f"{folder}/{name.partition('.')[0]}{end}" for folder in folders for end in (".py", "/"))
            if isinstance(file, str) and (name == "__main__" or file.startswith(tuple(starts))):
                files.append(file)
    return files


def check(job: _job.Job) -> None:
    """Call this as the loop begins. A file server's clock may be ahead, so its times count as well."""
    written = {}
    with contextlib.suppress(OSError):  # The working folder may be gone.
        for file in _own_files():
            with contextlib.suppress(OSError):
                written[file] = os.stat(file).st_mtime_ns
    before = _lib.library().keel_binding_date_code(job.handle, max([time.time_ns(), *written.values()]))
    if edited := [file for file, at in written.items() if 0 < before < at]:
        _lib.library().keel_binding_set_drifted(job.handle)
        print(
            f"keel: {edited[0]} has been written since the job began, and rank {job.rank} now runs it",
            file=sys.stderr,
        )
