"""Writes a rank's ledger as the watcher of PyTorch does, but with no library behind it: no call waits."""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

from keel import _lib

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BROADCAST, ALLREDUCE, ALLTOALLV, SEND, RECV, SETUP = 1, 3, 9, 12, 13, 22
FLOAT32, INT32, SUM, MAX, UNSEEN = 2, 8, 0, 4, -1
_excuses = itertools.count()
keel, job = _lib.library(), ctypes.c_void_p()
end, intend, block, unblock = (
    getattr(keel, f"keel_binding_foreign_{name}") for name in ("end", "intend", "block", "unblock")
)


def group(name, *ranks):
    return keel.keel_binding_foreign_group(
        job, name.encode(), (ctypes.c_int * len(ranks))(*ranks), len(ranks)
    )


def begin(of=None, kind=ALLREDUCE, type=FLOAT32, reduction=SUM, root=0, count=4):
    return keel.keel_binding_foreign_begin(job, of or world, kind, type, reduction, root, count, 0)


def call(times=1, **how):
    for _ in range(times):
        end(job, begin(**how), False)


def meet(name):
    Path(f"{os.environ['MEETING']}/{name}-{RANK}").touch()
    while not all(Path(f"{os.environ['MEETING']}/{name}-{rank}").exists() for rank in range(WORLD)):
        time.sleep(0.005)


def excuse(ranks):
    """Until they rest. On a busy machine they may be slow to come to their wait."""
    if RANK in ranks:
        keel.keel_section(job, b"on the way", 0)
    meet(f"excused {next(_excuses)}")


def rest(seconds=1000):
    keel.keel_section(job, None, 0)
    time.sleep(seconds)


def wait(**how):
    begin(**how)
    rest()


def time_out(ticket):
    meet("calling")
    time.sleep(1.2)
    end(job, ticket, True)
    sys.exit(1)


_lib.call("keel_binding_foreign_join", RANK, WORLD, ctypes.byref(job))
world = group(f"world {keel.keel_binding_foreign_worlds(job, 1)}", *range(WORLD))
meet("joined")
exec(sys.argv[1])
