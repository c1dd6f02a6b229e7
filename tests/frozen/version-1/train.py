"""The script of torch-checkpoint. All its numbers are exact, so any processor prints train.out.

keel run -n 2 train.py
keel run -n 2 --on-fault dump --checkpoint-dir DIR train.py die
"""

import os
import random
import signal
import sys

import numpy
import torch
import torch.distributed as dist

import keel.torch

dist.init_process_group("keel")
rank = dist.get_rank()
torch.manual_seed(rank)
random.seed(rank)
numpy.random.seed(rank)

# Only the checkpoint's record of the prologue can give a resumed job this value.
drawn = torch.tensor([0 if "resumed" in sys.argv else 7])
dist.broadcast(drawn, 0)

layer = torch.nn.Linear(2, 1, dtype=torch.float64)
for parameter in layer.parameters():
    torch.nn.init.ones_(parameter)
model = torch.nn.parallel.DistributedDataParallel(layer)
opt = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
sched = torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
extra = keel.torch.State(seen=[], total=torch.zeros(1))
loader = torch.utils.data.DataLoader(
    torch.arange(12.0).double().view(6, 2) + rank, batch_size=2, shuffle=True
)

state = {"model": model, "opt": opt, "sched": sched, "extra": extra}
for step in keel.torch.steps(8, state=state, data=loader):
    with step:
        if "die" in sys.argv and (rank, step.index) == (1, 4):
            os.kill(os.getpid(), signal.SIGKILL)
        model(step.batch + drawn).sum().backward()
        opt.step()
        opt.zero_grad()
        sched.step()
        extra.seen += [step.epoch, int(step.batch[0, 0]), random.getrandbits(8), numpy.random.randint(256)]
        extra.total += torch.randint(256, [1])

print("rank", rank, layer.weight.tolist(), layer.bias.tolist(), extra.seen, extra.total.tolist())
