"""torchrun --nproc-per-node 4 --max-restarts 1 ddp_gloo.py STEPS: the stock way, from checkpoints."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ddp_task import REPORT_EVERY, Task, say

LATEST = Path("latest")


def save(task: Task, next_step: int) -> None:
    """A checkpoint counts once every rank's file is whole."""
    state = {name: part.state_dict() for name, part in task.state.items()}
    torch.save((state, torch.get_rng_state()), f"{next_step}-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        partial = LATEST.with_suffix(".partial")
        partial.write_text(str(next_step))
        partial.replace(LATEST)


def load(task: Task) -> int:
    next_step = int(LATEST.read_text())
    state, generator = torch.load(f"{next_step}-{dist.get_rank()}.pt")
    for name, part in task.state.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(generator)
    return next_step


def main() -> None:
    dist.init_process_group("gloo")
    say(f"rank {dist.get_rank()} pid {os.getpid()}")
    task = Task(int(sys.argv[1]))
    first = load(task) if LATEST.exists() else 0
    for step in range(first, task.total):
        task.train(step)
        if step == first > 0 and dist.get_rank() == 0:
            say(f"resumed at {time.time()}")
        if (step + 1) % REPORT_EVERY == 0:
            save(task, step + 1)
    task.print_result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
