"""habits.py CASE,CASE... STEPS FAULT...: what scripts do to their state. A fault's place is a case."""

import collections
import copy
import dataclasses
import random
import sys

import numpy
import torch
import torch.distributed as dist
from faults import Plan, digest, exit_quickly, tensors_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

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
    opt = torch.optim.SGD(model.parameters(), 0.01)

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


class Annealed(nn.Linear):
    """Nothing but its weights is in its state_dict."""

    def __init__(self):
        super().__init__(3, 3)
        self.calls, self.hidden, self.losses, self.noise = (
            0,
            None,
            collections.deque(maxlen=3),
            nn.Dropout(0.5),
        )
        self.usage = {"rows": torch.zeros(3)}
        self.register_buffer("bias2", torch.zeros(3), persistent=False)

    def forward(self, inputs):
        self.calls += 1
        self.noise.p *= 0.9
        before = 0 if self.hidden is None else self.hidden.detach()
        self.hidden = (self.noise(super().forward(inputs)) + before + self.bias2.clone()).tanh()
        self.losses.append(self.hidden.sum().item())
        self.usage["rows"].data += inputs.mean(0)
        self.bias2.lerp_(self.usage["rows"], 0.1)
        self.scale = getattr(self, "scale", 1) * numpy.exp(-0.01)
        return self.hidden * (self.scale + 1 / self.calls) + sum(self.losses)


def counted():
    return buffers(Annealed)


class Cached(nn.Linear):
    """Flags that stand for what cannot be saved."""

    def __init__(self):
        super().__init__(3, 1)
        self.is_ready, self.inner = False, nn.Identity()

    def forward(self, inputs):
        if not self.is_ready:
            self.is_ready = True
            self.inner.register_forward_hook(lambda module, inputs, output: 2 * output)
        return super().forward(self.inner(inputs))


class Tabled(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.length = 0

    def forward(self, inputs):
        if not self.length:
            self.length, self.table = 3, torch.arange(1e6)
        return super().forward(inputs + self.table[: self.length])


class Viewed(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.row = None

    def forward(self, inputs):
        self.row = self.weight.data[0] if self.row is None else self.row
        return super().forward(inputs + self.row)


class Lookup:
    table = None


class Helped(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.is_ready, self.helper = False, Lookup()

    def forward(self, inputs):
        if not self.is_ready:
            self.is_ready, self.helper.table = True, torch.arange(3.0)
        return super().forward(inputs + self.helper.table)


class Filled(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.is_ready, self.table = False, torch.zeros(1 << 19)

    def forward(self, inputs):
        if not self.is_ready:
            self.is_ready = True
            self.table.fill_(1)
        return super().forward(inputs + self.table[:3])


class Late(nn.Linear):
    """Gains a hook in the step that is cut short, when its count has been saved already."""

    calls, is_hooked = 0, False

    def forward(self, inputs):
        self.calls += 1
        if index >= names.index("belated") + 1 and not self.is_hooked:
            self.is_hooked = True
            self.register_forward_hook(lambda module, inputs, output: 2 * output)
        return super().forward(inputs)


def helped():
    return buffers(Helped)


def filled():
    return buffers(Filled)


def belated():
    model = Late(3, 1)
    model.register_forward_hook(lambda *_: None)  # Else the call that adds a hook would not run it.

    def step():
        output = model(torch.ones(3))
        point()
        return output

    return [model], step


class Stream:
    """Its state is a position, up to which it draws."""

    def __init__(self):
        self.generator, self.drawn, self.position = random.Random(1), [], 0

    def take(self):
        self.position += 1
        self.drawn += [self.generator.random() for _ in range(len(self.drawn), self.position)]
        return self.drawn[self.position - 1]

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = position


def wound():
    stream = Stream()
    extra = keel.torch.State(streams=[Stream()])

    def step():
        numbers = torch.tensor([stream.take(), extra.streams[0].take()])
        point()
        return numbers

    return [stream, extra], step


def hooked():
    return buffers(Cached)


def tabled():
    return buffers(Tabled)


def viewed():
    return buffers(Viewed)


class Warming(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.001 * self.count
        super().step()


def warming():
    model = nn.Linear(3, 1)
    opt = Warming(model.parameters())

    def step():
        train(model, opt)
        point()
        return model.weight

    return [model, opt], step


class Delayed(torch.optim.lr_scheduler.LRScheduler):
    """Its state_dict has the scheduler inside it, and with that the optimizer."""

    def __init__(self, opt):
        self.after = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
        super().__init__(opt)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


class Whole:
    def __init__(self, model):
        self.model, self.total = model, 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, saved):
        vars(self).update(saved)


def referring():
    model = DistributedDataParallel(nn.Linear(3, 1))
    opt = torch.optim.SGD(model.parameters(), 0.1)
    sched, whole = Delayed(opt), Whole(model.module)

    def step():
        train(model, opt)
        sched.step()
        whole.total += whole.model.weight.detach()
        point()
        return whole.total

    return [model, opt, sched, whole], step


def forgotten():
    """The state has neither scheduler, scaler, average nor temperature."""
    model, temperature = DistributedDataParallel(nn.Linear(3, 1)), nn.Parameter(torch.ones(()))
    average = copy.deepcopy(model.module)
    opt = torch.optim.SGD([*model.parameters(), temperature], 0.01)
    schedulers = torch.optim.lr_scheduler
    phases = [schedulers.LinearLR(opt, total_iters=3), schedulers.StepLR(opt, 3, 0.5)]
    sched, scaler = schedulers.SequentialLR(opt, phases, [3]), torch.amp.GradScaler("cpu", growth_interval=4)

    def step():
        scaler.scale((model(torch.randn(4, 3)) * temperature).square().mean()).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        sched.step()
        average.weight.data.lerp_(model.module.weight.data, 0.1)
        point()
        return model.state_dict(), average.weight, temperature, torch.tensor(scaler.get_scale())

    return [model, opt], step


def drawn():
    """Generators that the state does not have."""
    own, python, arrays = torch.Generator().manual_seed(1), random.Random(2), numpy.random.default_rng(3)
    loader = DataLoader(range(9), 3, shuffle=True, generator=torch.Generator().manual_seed(4))

    def step():
        numbers = [torch.rand(2, generator=own), torch.tensor([python.random(), arrays.random()]), *loader]
        point()
        return numbers

    return [], step


def augment(samples):
    return torch.rand(2) + random.random() + numpy.random.rand() + sum(samples)


def passes():
    """A step is an epoch, and its loader's worker outlives it."""
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, collate_fn=augment)

    def step():
        first = list(loader)
        point()
        assert not torch.equal(first[0], next(iter(loader)))
        return first

    return [], step


def iterated():
    """Not exact, like the next."""
    batches = iter(DataLoader(range(100)))

    def step():
        batch = next(batches)
        point()
        return batch

    return [], step


def momentum():
    model = nn.Linear(3, 1)
    opt = torch.optim.Adam(model.parameters())

    def step():
        train(model, opt)
        point()
        return model.weight

    return [model], step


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

assert all(tensor.isfinite().all() for tensor in tensors_of(results))
print(f"rank {rank} step {index + 1}", *(f"{case}:{digest(results[case])}" for case in names))
exit_quickly()
