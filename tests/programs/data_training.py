"""data_training.py STEPS KIND,... FAULT...: DDP fed by `data=`. Ranks take the kinds of loader in turn."""

import itertools
import multiprocessing
import os
import random
import sys
import warnings

import loaders
import numpy
import torch
import torch.distributed as dist
from faults import Plan, digest, exit_quickly
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import keel.torch

warnings.simplefilter("ignore", UserWarning)  # About more workers than processors.
total, kinds, plan = int(sys.argv[1]), sys.argv[2].split(","), Plan(sys.argv[3:])
dist.init_process_group("keel")
rank, world = dist.get_rank(), dist.get_world_size()
for set_seed in torch.manual_seed, random.seed, numpy.random.seed:
    set_seed(rank)

kind = kinds[rank % len(kinds)]
model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1)))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
seen = keel.torch.State(batches="", score=0.0)
state = {"model": model, "opt": opt, "seen": seen}
if kind in loaders.PREPARED:
    from accelerate import Accelerator

    loader = Accelerator(cpu=True).prepare(loaders.PREPARED[kind](rank, world))
else:
    loader = (loaders.MAKERS | loaders.TOGETHER | loaders.FAULTY)[kind](rank, world)
if kind == "stateful":
    state["loader"] = loader  # Needless, but people will.
loads = itertools.count()  # Each worker counts its own.
loaders.on_load = lambda: plan.strike("sample", next(loads))
held_out = DataLoader(torch.eye(5), 2, num_workers=1, persistent_workers=True)

for step in keel.torch.steps(total, state=state, data=loader):
    with step:
        rows = loaders.rows(step.batch)
        is_last = getattr(loader, "end_of_dataloader", False)
        seen.batches = digest([rows, torch.tensor([*seen.batches.encode(), step.epoch, is_last])])
        rows = rows.mul_(0.5) if step.index % 5 == 4 and kind != "list" else rows / 2
        if plan.strike("step", step.index) == "worker":
            multiprocessing.active_children()[0].kill()
        loss = (model(rows.sin() + sum(loaders.global_noise())) - rows[:, 1:2]).square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        if rank == 1 and step.index % 6 == 2:
            with torch.no_grad():
                seen.score += sum(model.module(inputs).sum().item() for inputs in held_out)
        plan.strike("update", step.index)
        if rank == 0:
            print(f"step {step.index} epoch {step.epoch}")
        if os.path.exists("enough"):
            step.stop()

print(f"rank {rank} step {step.index + 1} epoch {step.epoch}", seen, digest(list(model.parameters())))
dist.destroy_process_group()
exit_quickly()
