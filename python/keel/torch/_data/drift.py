"""Telling that a recovery is not exact."""

import sys

from keel import _job, _lib


def report(what: str, advice: str) -> None:
    job = _job.current()
    _lib.library().keel_binding_set_drifted(job.handle)
    print(
        f"keel: rank {job.rank} {what}, so the run will differ from an unbroken one: {advice}",
        file=sys.stderr,
    )
