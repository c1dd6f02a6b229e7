"""What the tests of checkpoints share."""

import os
from pathlib import Path

from harness import PROGRAMS

FAULTY = PROGRAMS / "faulty"
SAVED = 75
IN_DIR = "--checkpoint-dir", "saved"


def preloading(library):
    """The variables that put one of the libraries from programs/ into every process of a job."""
    return {
        "LD_PRELOAD": PROGRAMS.parent / "lib" / f"lib{library}.so",
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
    }


BAD_DISK = preloading("bad_disk")


def shard(rank):
    return f"rank-{rank:05}.safetensors"


def synced(folder):
    path = folder / "synced"
    return path.read_text().split() if path.exists() else []


def checkpoints(folder):
    """Oldest first. Drafts are listed too."""
    return sorted(path for path in (folder / "saved").iterdir() if path.name != ".lock")


def steps_of(paths):
    return [int(path.name.rpartition("-")[2]) for path in paths]


def last_checkpoint(job):
    event = job.events("checkpoint")[-1]
    assert steps_of([Path(event["path"])]) == [event["step"]] and Path(event["path"]).is_dir()
    return event


def loaded(job):
    return [event["step"] for event in job.events("loaded")]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
