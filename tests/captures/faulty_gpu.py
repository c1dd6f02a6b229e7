"""A torchrun job over NCCL in which one rank suffers the fault named on the command line."""

import os
import signal
import sys
import time
from datetime import timedelta

import gpus
import torch
import torch.distributed as dist

VICTIM = 2
FAULTS = {
    "device-assert": gpus.FAULTS["assert"],
    "device-oom": gpus.FAULTS["oom"],
    "hang": lambda: time.sleep(600),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "healthy": lambda: None,
}

device = gpus.choose("cuda")
dist.init_process_group("nccl", timeout=timedelta(seconds=10), device_id=device)
rank = dist.get_rank()
for step in range(6):
    if step == 3 and rank == VICTIM and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        FAULTS[sys.argv[1]]()
    total = torch.ones(8, device=device)
    dist.all_reduce(total)
    loss = total[0].item() / (step + 1)
    if rank == 0:
        print(f"step {step} loss {loss:.3f}", flush=True)
dist.destroy_process_group()
