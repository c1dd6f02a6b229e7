"""resuming.py STEPS [CHANGE]: trains, and at the end saves its state to `final-RANK.pt` and prints a digest.

Rank 1 dies once in the step that a file `kill-N` names. CHANGE makes it another model; with `stages`, each
half of the ranks trains a model of its own.
"""

import dataclasses
import hashlib
import os
import random
import signal
import sys
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from faults import exit_quickly
from torch import nn

import keel.torch


@dataclasses.dataclass
class Best:
    step: int


def make_model(change):
    width = 9 if change == "wider" else 8
    model = nn.Sequential(
        nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, width), nn.Dropout(0.2)
    )
    model.extend([nn.Linear(width, width), nn.Linear(width, width)])
    model[6].weight = model[5].weight
    if change == "deeper":
        model.append(nn.Linear(width, width))
    model.register_buffer(
        "scale", torch.ones(3, dtype=torch.float16 if change == "dtype" else torch.bfloat16)
    )
    return model if change == "strides" else model.to(memory_format=torch.channels_last)


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().float().numpy().tobytes() for t in tensors)).hexdigest()[:16]


steps, change = int(sys.argv[1]), "".join(sys.argv[2:])
dist.init_process_group("keel")
rank, world = dist.get_rank(), dist.get_world_size()
group = None
if change == "stages":
    group = [dist.new_group(range(first, first + world // 2)) for first in (0, world // 2)][
        rank >= world // 2
    ]
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(make_model(change), process_group=group)
opt = (torch.optim.RMSprop if change == "optimizer" else torch.optim.Adam)(model.parameters(), lr=0.01)
sched = torch.optim.lr_scheduler.MultiStepLR(opt, [2, 5], 0.5)
extra = keel.torch.State(
    best=None,
    rng=numpy.random.default_rng(rank),
    others=[random.Random(rank), numpy.random.RandomState(1), torch.Generator(), torch.eye(2).to_sparse()],
    waves=torch.ones(3 if change == "state" else 2, dtype=torch.complex128),
)
average = keel.torch.State(weight=torch.zeros(8, 16))
state = {"opt": opt, "model": model, "sched": sched, "extra": extra}
state["average"] = keel.torch.replicated(average, group)

first = None
for step in keel.torch.steps(steps, state=state):
    with step:
        first = step.index if first is None else first
        if rank == 1 and (order := Path(f"kill-{step.index}")).exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.randn(5, 3, 3, 3) + extra.rng.random()).square().mean().backward()
        opt.step()
        opt.zero_grad()
        sched.step()
        average.weight.lerp_(model.module[3].weight.detach()[:8], 0.5)
        extra.best = os.getpid if change == "function" else Best(step.index)

torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, f"final-{rank}.pt")
weights = digest([*model.state_dict().values(), average.weight])
print(f"rank {rank} began at {first}")
print(f"rank {rank} step {steps} lr {sched.get_last_lr()} {weights}")
exit_quickly()
