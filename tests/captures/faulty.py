"""A torchrun job over Gloo in which one rank suffers the fault named on the command line."""

import ctypes
import os
import resource
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

VICTIM = 2
fault = sys.argv[1]


def suffer():
    if fault == "exception" or (fault == "restart" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
        raise KeyError("labels")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(3)
    if fault == "hang":
        time.sleep(600)
    if fault == "disk-full":
        with open("/dev/full", "wb", buffering=0) as checkpoint:
            checkpoint.write(b"weights")
    if fault == "fd-limit":
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        [os.pipe() for _ in range(64)]
    if fault == "host-oom":
        torch.empty(1 << 46)
    if fault == "missing-file":
        torch.load("/nonexistent/shard-2.pt")
    if fault == "terminate":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)


dist.init_process_group("gloo", timeout=timedelta(seconds=120))
group = dist.new_group(timeout=timedelta(seconds=6))
dist.barrier()
rank = dist.get_rank()
for step in range(6):
    size = 8
    if step == 3 and rank == VICTIM:
        suffer()
        size = 4096 if fault.startswith("size") else size
    if step == 3 and fault == "all-raise":
        raise ValueError("the schedule has no step 3")
    dist.all_reduce(torch.ones(size), group=group)
    if rank == 0:
        print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
dist.destroy_process_group()
