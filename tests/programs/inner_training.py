"""inner_training.py DEVICE STEPS FAULT...: DDP, messages and a subgroup, all through an inner backend."""

import os
import random
import signal
import sys
import time
from datetime import timedelta
from unittest.mock import Mock

import gpus
import torch
import torch.distributed as dist
from faults import Plan, digest, exit_quickly, first_time, tensors_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import keel.torch
from keel import _gloo
from keel.torch import _connection, _progress

device, total, plan = gpus.choose(sys.argv[1]), int(sys.argv[2]), Plan(sys.argv[3:])
dist.init_process_group("keel", timeout=timedelta(seconds=float(os.getenv("TIMEOUT", 1800))))
rank, size = dist.get_rank(), dist.get_world_size()
ends = dist.new_group([0, size - 1])

# Only the first process to get here draws the seed that an unbroken run has.
known = rank == 0 and (first_time("seeded") or os.environ.get("SAME_SEED"))
seed = torch.tensor([1234 if known else random.randrange(2**31)], device=device)
dist.broadcast(seed, 0)
torch.manual_seed(int(seed) + rank)
layers = nn.Linear(32, 128), nn.BatchNorm1d(128), nn.Tanh(), nn.Dropout(0.2), nn.Linear(128, 128)
net = nn.Sequential(*layers, nn.Linear(128, 4)).to(device)
model = DistributedDataParallel(net, bucket_cap_mb=0.01)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
extra = keel.torch.State(ring=torch.full((3, 2), float(rank), device=device).t())
net[0].weight.register_hook(lambda _: strike("backward") and None)


def fail_like_nccl():
    """As when a peer's host has gone, which NCCL may notice before Keel does."""
    for connection in _connection._open:
        real, error = connection.backend, RuntimeError("NCCL GroupEnd failed: remote process exited")
        effects = {"allreduce": error, "_end_coalescing": error, "abort": real.abort}
        connection.backend = Mock(**{f"{name}.side_effect": effect for name, effect in effects.items()})


def pose_as_device(reached):
    """Calls that never end, for machines without a device. Keel looks at them as its watcher would."""
    calls = _progress.Progress()
    for answer in reached:
        calls.add(device, 0, Mock(return_value=answer), Mock(get_future_result=torch.futures.Future))
    for _ in range(3):
        calls.look()


def strike(place):
    act = plan.strike(place, index)
    if act == "sleep":
        time.sleep(3600)
    if act == "late":  # The pause only chooses the instant.
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "cut":
        _gloo.abort()
    if act in ("held", "behind"):
        pose_as_device(reached=[False] if act == "held" else [True, False])
    if act == "fail":
        fail_like_nccl()
    if act in gpus.FAULTS:
        gpus.FAULTS[act]()
    return act


def find_library(name, find=_connection.find_library):
    """The last moment before a communicator is built."""
    strike("connect")
    return find(name)


index, _connection.find_library = 0, find_library


def pass_on(loss):
    received = torch.empty_like(extra.ring)
    with dist._coalescing_manager(device=device, async_ops=True) as block:
        dist.isend(extra.ring + loss, (rank + 1) % size)
        strike("batch")
        dist.irecv(received, (rank - 1) % size)
    strike("messages")
    block.wait()
    extra.ring.copy_(received / 2)


for step in keel.torch.steps(total, state={"model": model, "opt": opt, "extra": extra}):
    with step:
        index = step.index
        strike("step")
        inputs = torch.randn(16, 32, device=device) + int(seed) % 3
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1))
        loss.backward()
        opt.step()
        opt.zero_grad()
        pass_on(loss.detach())
        if rank in (0, size - 1):
            dist.all_reduce(extra.ring, group=ends)
        strike("launch")
        # Large enough to be under way when a rank dies.
        work = dist.all_reduce(torch.ones(500_000, device=device), async_op=True)
        strike("flight")
        work.wait()
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if strike("type") else torch.float32, device=device))
        if rank == 0:
            print(f"step {index}", flush=True)
        if os.path.exists("enough"):
            step.stop()

parts = list(model.parameters()), list(model.buffers()), opt.state_dict()["state"], extra.ring
print(
    f"rank {rank} step {index + 1}", *(digest([t.cpu().contiguous() for t in tensors_of(p)]) for p in parts)
)
# In Keel's own order, ((1e8 + 1) - 1e8), every element is 0. A ring begins each part at another rank.
terms = torch.full((300_000,), (1e8, 1.0, -1e8)[rank], device=device)
dist.all_reduce(terms)
print(f"sums of {rank}: {terms.unique().tolist()}", flush=True)
dist.barrier()
index = 0
dist.all_reduce(torch.ones(5 if strike("end") else 4, device=device))
dist.destroy_process_group()
exit_quickly()
