"""keel run -n 4 ddp_keel.py STEPS"""

import sys

import torch.distributed as dist
from ddp_task import Task

import keel.torch

dist.init_process_group("keel")
task = Task(int(sys.argv[1]))
for step in keel.torch.steps(task.total, state=task.state):
    with step:
        task.train(step.index)
task.print_result()
dist.destroy_process_group()
