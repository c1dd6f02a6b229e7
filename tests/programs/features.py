"""features.py CASE,CASE... STEPS FAULT...: a small model for each way of training, on four ranks.

A fault's place is a case's name and the number of a point within its step, as in `hybrid3`. There is a
point at each block's forward and backward pass, and around the update.
"""

import contextlib
import copy
import itertools
import os
import sys

import gpus
import torch
import torch.distributed as dist
from faults import Plan, digest, exit_quickly, tensors_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import keel
import keel.torch

names, total, plan = sys.argv[1].split(","), int(sys.argv[2]), Plan(sys.argv[3:])
device = gpus.choose(os.getenv("DEVICE", "cpu"))
if device.type != "cpu":
    torch.set_default_device(device)
dist.init_process_group("keel")
rank, world = dist.get_rank(), dist.get_world_size()
line = init_device_mesh(device.type, (world,))
square = init_device_mesh(device.type, (2, world // 2), mesh_dim_names=("outer", "inner"))
torch._dynamo.config.fail_on_recompile_limit_hit = True
case, index, points = "", -1, itertools.count()


@torch.compiler.disable
def point(*_):
    if plan.strike(f"{case}{next(points)}", index) == "link":
        keel.report_error("link")


class Block(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.up, self.down, self.recompute = nn.Linear(6, 10), nn.Linear(10, 6), recompute

    def mix(self, hidden):
        return self.down(self.up(hidden).tanh())

    def forward(self, hidden):
        mixed = checkpoint(self.mix, hidden, use_reentrant=False) if self.recompute else self.mix(hidden)
        return hidden + nn.functional.dropout(mixed, 0.1, self.training)


@torch.compiler.disable
def watch(block, inputs, output):
    point()
    if output.requires_grad:
        output.register_hook(point)


class Net(nn.Module):
    """No size divides by four, and some ranks' shards of `scale` are empty."""

    def __init__(self, recompute=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Block(recompute) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(1))
        for block in self.blocks:
            block.register_forward_hook(watch)

    def forward(self, tokens, skip=None):
        hidden = self.embedding(tokens)
        for number, block in enumerate(self.blocks):
            hidden = hidden if number == skip else block(hidden)
        return self.head(hidden) * self.scale


def loss_of(model, **options):
    tokens = torch.randint(7, (9,))
    return nn.functional.cross_entropy(model(tokens[:-1], **options).float(), tokens[1:])


def shard(model, mesh=line, **options):
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def update(opt, **options):
    point()
    opt.step()
    point()
    opt.zero_grad(**options)


def plainly(model, opt):
    def train():
        loss_of(model).backward()
        update(opt)

    return {"model": model, "opt": opt}, train


def fsdp():
    """Made on the meta device, and evaluated now and then, which leaves the root's parameters gathered."""
    with torch.device("meta"):
        model = shard(Net(recompute=True))
    model.to_empty(device=device)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.3)
    opt, extra = adam(model), keel.torch.State(norm=None, losses=[])
    sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)
    with torch.no_grad():
        loss_of(model)

    def train():
        opt.zero_grad()
        loss_of(model.train()).backward()
        extra.norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        point()
        opt.step()
        sched.step()
        if index % 2:
            with torch.no_grad():
                extra.losses = [*extra.losses[-2:], loss_of(model.eval()), extra.norm.full_tensor()]

    return {"model": model, "opt": opt, "sched": sched, "extra": extra}, train


def hybrid():
    """Mixed precision. Of three steps, the first reduces nothing and the second only among shards."""
    model = shard(Net(), square, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    opt = adam(model)

    def train():
        if index % 3 == 1:
            model.set_requires_gradient_sync(True)
        model.set_requires_all_reduce(index % 3 == 2)
        loss_of(model).backward()
        if index % 3 == 2:
            update(opt, set_to_none=False)
            model.set_requires_gradient_sync(False)

    return {"model": model, "opt": opt}, train


def prefetch():
    """A teacher outside the state, a block that is left out at times, and gradients reduced in each step."""
    model, teacher = Net(), shard(Net().requires_grad_(False), reshard_after_forward=True)
    fully_shard(model.blocks[0], mesh=line, reshard_after_forward=2)
    fully_shard(model.blocks[1], mesh=line, reshard_after_forward=False, shard_placement_fn=by_columns)
    fully_shard(model, mesh=line, reshard_after_forward=True)
    model.set_modules_to_forward_prefetch([model.blocks[0]])
    model.set_reduce_scatter_unused_params(True)
    opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train():
        model.set_reshard_after_backward(index % 2 == 1)
        (loss_of(model, skip=None if index % 4 == 2 else 1) * loss_of(teacher)).backward()
        if index % 2:
            update(opt, set_to_none=False)
            model.unshard(async_op=True)

    return {"model": model, "opt": opt}, train


def by_columns(parameter):
    return Shard(parameter.ndim - 1)


def tensor():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = Net()
    for block in model.blocks:
        parallelize_module(block, square["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    shard(model, square["outer"])
    return plainly(model, adam(model))


class Trainer:
    """As PyTorch's guide to distributed checkpoints has it."""

    def __init__(self, model, opt):
        self.model, self.opt = model, opt

    def state_dict(self):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "opt"), get_state_dict(self.model, self.opt), strict=True))

    def load_state_dict(self, saved):
        from torch.distributed.checkpoint.state_dict import set_state_dict

        set_state_dict(self.model, self.opt, model_state_dict=saved["model"], optim_state_dict=saved["opt"])


def wrapped():
    model = shard(Net())
    state, train = plainly(model, adam(model))
    return {"trainer": Trainer(**state)}, train


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(Net())
    first, second = model.module.blocks
    early = [model.module.scale, model.module.head.weight, *first.parameters()]
    opt = ZeroRedundancyOptimizer(early, torch.optim.Adam, parameters_as_bucket_view=True, lr=0.01)

    def train():
        model.zero_grad()
        loss_of(model).backward()
        if index == 2:
            opt.add_param_group({"params": second.parameters(), "lr": 0.02})
        update(opt)
        opt.param_groups[0]["lr"] *= 0.9

    return {"model": model, "opt": opt}, train


def scaled():
    """Two optimizers under one GradScaler, whose scale overflows at times, and two moving averages."""
    model = DistributedDataParallel(Net())
    model.module.register_buffer("seen", torch.zeros(()))
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**17, growth_interval=2)
    opts = adam(model.module.blocks), torch.optim.SGD(model.module.head.parameters(), 0.01, momentum=0.9)
    swa, ema = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model.module).requires_grad_(False)

    def train():
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        for opt in opts:
            scaler.unscale_(opt)
            point()
            dist.all_reduce(loss.detach())
            scaler.step(opt)
        scaler.update()
        model.zero_grad()
        swa.update_parameters(model)
        with torch.no_grad():
            torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 0.1)
            model.module.seen += loss_of(swa)

    return {"model": model, "a": opts[0], "b": opts[1], "scaler": scaler, "swa": swa, "ema": ema}, train


def unused():
    """A block that only the steps under no_sync use."""
    model = DistributedDataParallel(Net(), find_unused_parameters=True)
    opt = adam(model)

    def train():
        with model.no_sync() if index % 3 < 2 else contextlib.nullcontext():
            loss_of(model, skip=1 if index % 3 else None).backward()
        if index % 3 == 2:
            update(opt)

    return {"model": model, "opt": opt}, train


def own():
    """Each rank's optimizer has state for only some parameters, as distributed Muon has."""
    model = DistributedDataParallel(Net())
    parameters = list(model.parameters())
    opt = torch.optim.Adam(parameters[rank::world], 0.01 + rank / 100)

    def train():
        model.zero_grad()
        loss_of(model).backward()
        update(opt)
        for number, parameter in enumerate(parameters):
            dist.broadcast(parameter.detach(), number % world)

    return {"model": model, "opt": keel.torch.replicated(opt, [rank])}, train


def accelerated():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision="bf16"), Net()
    opt = adam(model)
    model, opt, sched = accelerator.prepare(model, opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.99))
    assert isinstance(model, DistributedDataParallel)

    def train():
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model))
            update(opt)
            sched.step()

    return {"model": model, "opt": opt, "sched": sched}, train


def around():
    model = DistributedDataParallel(Net())
    model.module.register_buffer("constant", torch.zeros(1))
    return plainly(torch.compile(model), adam(model))


def inside():
    model = DistributedDataParallel(torch.compile(Net()))
    return plainly(model, adam(model))


def blockwise():
    model = Net()
    for block in model.blocks:
        block.compile()
    return plainly(shard(model), adam(model))


def stepping():
    """The optimizer is compiled. Its code is made for the very tensors of its state."""
    model = DistributedDataParallel(Net())
    opt = torch.optim.AdamW(model.parameters(), torch.tensor(0.01))
    opt.step = torch.compile(opt.step)
    return plainly(model, opt)


state, trains = {}, {}
for case in names:
    torch.manual_seed(0)
    entries, trains[case] = globals()[case]()
    state |= {f"{case} {name}": entry for name, entry in entries.items() if name != os.getenv("LEAVE_OUT")}
torch.manual_seed(rank)


def gather_weights():
    models = {name: getattr(entry, "model", entry) for name, entry in state.items()}
    return {
        f"{name}.{key}": tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, model in models.items()
        if isinstance(model, nn.Module)
        for key, tensor in model.state_dict().items()
    }


for step in keel.torch.steps(total, state=state):
    with step:
        index = step.index
        if os.getenv("KEEP_STEP") == str(index):
            torch.save(gather_weights(), f"weights-{rank}.pt")
        for case in names:
            points = itertools.count()
            trains[case]()
        if rank == 0:
            print(f"step {index}")
        if os.path.exists("enough"):
            step.stop()

weights = gather_weights()
assert all(tensor.isfinite().all() for tensor in weights.values())
extras = tensors_of([vars(entry).get("losses") for entry in state.values()])
sums = (f"{case}:{digest({k: t for k, t in weights.items() if k.startswith(case)})}" for case in names)
print(f"rank {rank} step {index + 1}", *sums, digest([tensor + 0 for tensor in extras]))
exit_quickly()
