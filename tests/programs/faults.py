"""Faults that a Python rank brings on itself, given as words RANK:PLACE:STEP[:ACT[:TIMES]]."""

import contextlib
import ctypes
import hashlib
import mmap
import os
import signal
import sys

import torch

import keel


def first_time(name):
    with contextlib.suppress(FileExistsError):
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
        return True
    return False


def exit_quickly():
    """Python would take a second of each rank's time to take PyTorch apart."""
    sys.stdout.flush()
    os._exit(0)


class Plan:
    def __init__(self, words):
        self.faults = [[*word.split(":"), *["kill", "1"][word.count(":") - 2 :]] for word in words]
        self.rank = os.environ.get("RANK", "0")

    def strike(self, place, step=0):
        """The act that is due here, if any. "kill" and "raise" do not return."""
        for number, (rank, where, when, act, times) in enumerate(self.faults):
            due = rank in ("*", self.rank) and where == place and when in ("*", str(step))
            if due and any(first_time(f"struck-{number}-{self.rank}-{turn}") for turn in range(int(times))):
                if act == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if act == "raise":
                    raise ValueError(f"planned failure at {place} {step}")
                return act
        return None


class Trap:
    """A tensor with a page in its middle that can be made to kill whoever touches it."""

    def __init__(self, pages):
        self.tensor = torch.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), dtype=torch.float32)
        self.middle = ctypes.c_void_p(self.tensor.data_ptr() + pages // 2 * mmap.PAGESIZE)

    def arm(self, act):
        if act:
            assert ctypes.CDLL(None).mprotect(self.middle, mmap.PAGESIZE, 0) == 0


def damage(act, tensor):
    """Flip a bit, cut the file under a page, or spoil all and say so."""
    middle = tensor.data_ptr() + tensor.nbytes // 2
    if act == "flip":
        ctypes.c_uint8.from_address(middle).value ^= 0x10
    if act == "truncate":
        page, size = ctypes.c_void_p(middle - middle % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
        fixed, empty = 0x10, os.memfd_create("empty")
        assert ctypes.CDLL(None).mmap(page, size, 3, fixed | mmap.MAP_SHARED, empty, ctypes.c_long(0)) != -1
    if act == "uce":
        tensor.detach().fill_(torch.nan)
        keel.report_error("memory", "on device 0")


def tensors_of(value):
    if torch.is_tensor(value):
        return [value]
    if isinstance(value, dict):
        value = [item for _, item in sorted(value.items())]
    return [t for item in value for t in tensors_of(item)] if isinstance(value, list | tuple) else []


def digest(value):
    data = b"".join(t.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() for t in tensors_of(value))
    return hashlib.sha256(data).hexdigest()[:16]
