"""inner_in_flight.py DEVICE OPERATION...: in step N, the last rank dies with the Nth operation half sent."""

import os
import signal
import sys
import time
from pathlib import Path

import gpus
import torch
import torch.distributed as dist
from faults import first_time

import keel.torch

# Far more than a socket holds.
LARGE, UNDER_WAY = 1 << 23, 1 << 20

device, operations = gpus.choose(sys.argv[1]), sys.argv[2:]
dist.init_process_group("keel")
rank, last = dist.get_rank(), dist.get_world_size() - 1
state = keel.torch.State(total=torch.full((6,), float(rank), device=device))


def written():
    return int(Path("/proc/self/io").read_text().split()[3])


def messages(data):
    if rank == last:
        return [dist.isend(data, 0).wait]
    return [dist.irecv(data, last).wait] if rank == 0 else []


def future(data):
    return [dist.broadcast(data, last, async_op=True).get_future().wait]


def queued(data):
    """Gloo has two workers, so the exchange waits behind both, and would then write into the state."""
    works = [dist.broadcast(part, last, async_op=True) for part in (data, data.clone())]
    works.append(dist.all_to_all_single(state.total, state.total + 1, async_op=True))
    return [work.wait for work in works]


late = None  # Survivors keep it, and a replacement makes it again.
for step in keel.torch.steps(len(operations), state={"state": state}):
    with step:
        late = late or dist.new_group()
        dist.all_reduce(torch.ones(1, device=device), group=late)
        data, before = torch.full((LARGE,), float(rank + step.index), device=device), written()
        waits = globals()[operations[step.index]](data)
        if rank == last and first_time(f"struck-{step.index}"):
            # NCCL does not write, and is struck at once.
            while "gloo" in os.environ["KEEL_INNER_BACKEND"] and written() < before + UNDER_WAY:
                time.sleep(0)
            os.kill(os.getpid(), signal.SIGKILL)
        for wait in waits:
            wait()
        state.total += data[-6:]

print(f"rank {rank} step {len(operations)}", *state.total.int().tolist(), flush=True)
