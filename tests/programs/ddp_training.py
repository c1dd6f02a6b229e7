"""ddp_training.py BACKEND STEPS FAULT...: DDP with all that makes an exact recovery hard."""

import os
import random
import sys

import numpy
import torch
import torch.distributed as dist
from faults import Plan, Trap, damage, digest, exit_quickly, first_time
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import keel.torch

backend, total, plan = sys.argv[1], int(sys.argv[2]), Plan(sys.argv[3:])
plan.strike("start")
dist.init_process_group(backend)
rank = dist.get_rank()
plan.strike("replay" if keel.is_replacement() else "prologue")

# Only the first process to get here draws the seeds that an unbroken run has.
known = rank == 0 and (first_time("seeded") or os.environ.get("SAME_SEED"))
seed = torch.tensor([1234 if known else random.randrange(2**31)])
dist.broadcast(seed, 0)
settings = [{"data seed": 77 if known else random.randrange(2**62)}]
dist.broadcast_object_list(settings, src=0)
data_seed = settings[0]["data seed"] + int(seed)
for set_seed in torch.manual_seed, random.seed, numpy.random.seed:
    set_seed(int(seed) + rank)

net = nn.Sequential(
    *(nn.Linear(32, 128, bias=False), nn.BatchNorm1d(128), nn.Tanh(), nn.Dropout(0.2)),
    *(
        nn.Linear(128, 128, bias=False),
        nn.BatchNorm1d(128),
        nn.Tanh(),
        nn.Linear(128, 128),
        nn.Linear(128, 4),
    ),
)
model = DistributedDataParallel(net, bucket_cap_mb=0.05)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, (step + 1) / 3) * 0.99**step)
in_snapshot, in_collective = Trap(16), Trap(512)
extra = keel.torch.State(best=float("inf"), history=[], trap=in_snapshot.tensor)
index = -1
for layer in 0, 4, 8:
    net[layer].weight.register_hook(lambda _, layer=layer: plan.strike(f"backward{layer}", index) and None)
net[4].register_forward_hook(lambda *_: plan.strike("forward", index) and None)
net.register_load_state_dict_post_hook(lambda *_: plan.strike("load") and None)


def batch(number):
    inputs = torch.randn(16, 32, generator=torch.Generator().manual_seed(data_seed + 100 * number + rank))
    return inputs + 0.01 * (numpy.random.rand() + random.random()), inputs[:, :4].argmax(1)


def evaluate():
    model.eval()
    with torch.no_grad():
        inputs, labels = batch(-1)
        score = nn.functional.cross_entropy(model(inputs), labels)
    plan.strike("evaluation", index)
    dist.all_reduce(score)
    model.train()
    extra.history.append(score.item())
    extra.best = min(extra.best, score.item())


state = {"model": model, "opt": opt, "sched": sched, "extra": extra}
state.pop(os.environ.get("LEAVE_OUT"), None)
for step in keel.torch.steps(total, state=state):
    with step:
        index = step.index
        damage(plan.strike("step", index), net[4].weight)
        inputs, labels = batch(index)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        in_collective.arm(plan.strike("collective", index))
        dist.all_reduce(in_collective.tensor)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        plan.strike("update", index)
        opt.zero_grad()
        sched.step()
        if index % 3 == 2:
            evaluate()
        if rank == 0:
            print(f"step {index}{' repeated' * step.repeated}")
        if os.path.exists("enough"):
            step.stop()
        in_snapshot.arm(plan.strike("snapshot", index))

plan.strike("epilogue")
dist.barrier()
parts = list(model.parameters()), list(model.buffers()), opt.state_dict()["state"], loss
result = *map(digest, parts), sched.get_last_lr(), extra.best, extra.history[-9:]
# One write, as torchrun leaves the ranks' output unbuffered.
sys.stdout.write(f"rank {rank} step {index + 1} {' '.join(map(str, result))}\n")
torch.save(parts[:3], f"result-{rank}.pt")
dist.destroy_process_group()
exit_quickly()
