"""habits.py CASE,CASE... STEPS FAULT...: what ordinary scripts do to their state. A fault's place is a case."""

import dataclasses
import sys

import torch
import torch.distributed as dist
from faults import Plan, digest, exit_quickly
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import keel.torch

names, total, plan = sys.argv[1].split(","), int(sys.argv[2]), Plan(sys.argv[3:])
dist.init_process_group("keel")
rank, case, index = dist.get_rank(), "", -1


def point():
    """A fault on another rank ends the step here."""
    if plan.strike(case, index) == "link":
        keel.report_error("link")
    dist.barrier()


def train(model, opt):
    model(torch.randn(4, 3)).square().mean().backward()
    opt.step()
    opt.zero_grad()


def gradient():
    """A model written out by hand, with no optimizer."""
    weight = torch.ones(3, requires_grad=True)

    def step():
        (weight * torch.randn(3)).square().sum().backward()
        point()
        dist.all_reduce(weight.grad)
        weight.data -= 0.01 * weight.grad
        weight.grad = None
        return weight

    return [keel.torch.State(weight=weight)], step


def contained():
    """What is given inside a container has other names too."""
    layer, generators = nn.Linear(3, 1), (torch.Generator().manual_seed(rank),)
    extra = keel.torch.State(layers=[layer.state_dict()], generators=generators)

    def step():
        layer.weight.data += torch.randn(3, generator=generators[0])
        point()
        return layer.weight

    return [extra], step


@dataclasses.dataclass
class Meter:
    total: torch.Tensor
    count: int = 0


def attributes():
    meter = Meter(torch.zeros(()))

    def step():
        meter.total += torch.rand(())
        meter.count += 1
        point()
        return meter.total / meter.count

    return [keel.torch.State(meter=meter)], step


def assigned():
    """Weights that are made anew from their gradients."""
    extra = keel.torch.State(weights=[torch.ones(3, requires_grad=True)])

    def step():
        (extra.weights[0] * torch.randn(3)).square().sum().backward()
        point()
        extra.weights = [(w - 0.01 * w.grad).detach().requires_grad_() for w in extra.weights]
        return extra.weights

    return [extra], step


class Statistics(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("count", torch.tensor(0))

    def forward(self, inputs):
        self.count = self.count + 0.5
        return super().forward(inputs) / self.count


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("seen", torch.empty(0, 3))

    def forward(self, inputs):
        self.seen = torch.cat([self.seen, inputs])
        return super().forward(inputs - self.seen.mean(0))


class Centre(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("centre", None)

    def forward(self, inputs):
        self.centre = inputs.mean(0) if self.centre is None else self.centre.lerp(inputs.mean(0), 0.1)
        return super().forward(inputs - self.centre)


def buffers(kind):
    model = DistributedDataParallel(kind())
    opt = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        train(model, opt)
        point()
        return model.state_dict()

    return [model, opt], step


def retyped():
    return buffers(Statistics)


def grown():
    return buffers(Queue)


def late():
    return buffers(Centre)


class Average:
    def __init__(self, model):
        self.weight = model.weight.detach().clone()

    def state_dict(self):
        return self.weight

    def load_state_dict(self, weight):
        self.weight.copy_(weight)


def swapped():
    """The weights' average takes their place for an evaluation."""
    model = nn.Linear(3, 1)
    opt, average = torch.optim.SGD(model.parameters(), 0.1), Average(model)

    def step():
        train(model, opt)
        average.weight.lerp_(model.weight.data, 0.5)
        backup, model.weight.data = model.weight.data, average.weight
        point()
        model.weight.data = backup
        return model.weight, average.weight

    return [model, opt, average], step


class Wrapper(torch.optim.Optimizer):
    """Shares its groups with the optimizer inside it, as Lookahead and SAM do."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups, self.state = inner.param_groups, inner.state

    def step(self):
        self.inner.step()

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


def wrapped():
    model = DistributedDataParallel(nn.Linear(3, 1))
    opt = Wrapper(torch.optim.Adam(model.parameters(), 0.1))
    sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)

    def step():
        train(model, opt)
        point()
        sched.step()
        return model.state_dict()

    return [model, opt, sched], step


def sparse():
    """Gradients are cleared in place, and first."""
    model = nn.Embedding(5, 2, sparse=True)
    opt = torch.optim.SparseAdam(model.parameters(), 0.1)

    def step():
        opt.zero_grad(set_to_none=False)
        model(torch.randint(5, (3,))).square().sum().backward()
        point()
        opt.step()
        return model.weight

    return [model, opt], step


state, steps, results = {}, {}, {}
torch.manual_seed(rank)
for case in names:
    entries, steps[case] = globals()[case]()
    state |= {f"{case} {number}": entry for number, entry in enumerate(entries)}

for step in keel.torch.steps(total, state=state):
    with step:
        index = step.index
        for case in names:
            results[case] = steps[case]()
        state["step"] = index  # As for the script's own checkpoint.

print(f"rank {rank} step {index + 1}", *(f"{case}:{digest(results[case])}" for case in names))
exit_quickly()
