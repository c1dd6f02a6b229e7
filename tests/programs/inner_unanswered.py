"""inner_unanswered.py DEVICE SCENE...: in the first try of each step, receives that nobody sends to."""

import os
import signal
import sys
import time

import gpus
import torch
import torch.distributed as dist

import keel.torch

device, scenes = gpus.choose(sys.argv[1]), sys.argv[2:]
dist.init_process_group("keel")
rank, last = dist.get_rank(), dist.get_world_size() - 1
other = dist.new_group()


def receive(sender, tag=0, group=None):
    return dist.irecv(torch.zeros(1, device=device), sender, group, tag).get_future()


def raises():
    if rank == last:
        receive(0)
        raise ValueError("as planned")


def chained():
    """A callback waits for a later operation."""
    if rank != last:
        first, second = receive(1 - rank, 1), receive(1 - rank, 2)
        both = first.then(lambda _: second.wait())
    dist.all_reduce(torch.ones(1, device=device))
    if rank == last:
        os.kill(os.getpid(), signal.SIGKILL)
    both.wait()


def destroyed():
    receive((rank + 1) % (last + 1), group=other)
    dist.all_reduce(torch.ones(1, device=device))
    dist.destroy_process_group(other)


def sleeps():
    time.sleep(3600) if rank == last else receive(last).wait()


for step in keel.torch.steps(len(scenes), state={}):
    with step:
        dist.all_reduce(torch.ones(1, device=device))
        if not step.repeated:
            globals()[scenes[step.index]]()
        dist.all_reduce(torch.ones(1, device=device))
dist.destroy_process_group()
