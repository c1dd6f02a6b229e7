"""bystanders.py STEPS FAULT...: a correct script, with much in its variables that is no state."""

import math
import sys
import weakref

import torch
import torch.distributed as dist
from faults import Plan, exit_quickly
from torch import nn

import keel.torch


def touch(*_):
    raise KeyboardInterrupt("Keel has run the script's code")  # No `except Exception` hides it.


class Proxy:
    __getattribute__ = touch


class Shards(list):
    __len__ = __iter__ = touch


class Bare(nn.Module):
    def __init__(self):
        pass


class Odd(nn.Linear):
    parameters = touch


class Labelled(nn.Module):
    """Its cache follows from the rank and the size."""

    def __init__(self):
        super().__init__()
        vars(self).update(label=None, lazy=Proxy(), dummy=torch.empty(0, device="meta"))

    def forward(self):
        self.label = self.label or (dist.get_rank(), dist.get_world_size())
        return self.label


def large():
    """More than Keel keeps a copy of."""
    return nn.Embedding.from_pretrained(torch.full((5 << 20, 1), math.nan))


def main():
    total, plan, is_edited = int(sys.argv[1]), Plan(sys.argv[2:]), dist.get_world_size() == 2
    _others = Proxy(), Shards(), Bare(), Odd(1, 1), nn.LazyLinear(1), nn.Linear(1, 1, device="meta")
    teacher, labelled = large().train(not is_edited), Labelled()
    tuned = nn.Sequential(large(), nn.Linear(1, 1))
    dropped, warmup = nn.Sequential(nn.Sequential(nn.Linear(1, 1))), torch.ones(1)
    remains = weakref.ref(dropped[0][0].weight), weakref.ref(warmup)
    state = {"head": keel.torch.State(tensors=tuned[1].state_dict()), "labelled": labelled}
    for step in keel.torch.steps(total, state=state):
        with step:
            dropped = warmup = None
            assert all(find() is None for find in remains)
            assert labelled() == (dist.get_rank(), dist.get_world_size())
            assert teacher.training != is_edited
            tuned[1].bias.data += 1
            plan.strike("loop", step.index)
            dist.barrier()


dist.init_process_group("keel")
main()
exit_quickly()
