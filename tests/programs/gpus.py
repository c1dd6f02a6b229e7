"""A rank's GPU, on a machine that may have fewer of them than ranks."""

import os

import torch


def choose(kind):
    if kind != "cuda":
        return torch.device(kind)
    rank, count = int(os.environ["RANK"]), torch.cuda.device_count()
    if count < int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL refuses two ranks on one GPU of one host.
    torch.cuda.set_device(rank % count)
    torch.use_deterministic_algorithms(True)
    return torch.device("cuda", rank % count)


FAULTS = {
    "assert": lambda: torch.ones(3, device="cuda")[torch.tensor([7], device="cuda")],
    "oom": lambda: torch.empty(1 << 40, device="cuda"),
    "hang": lambda: torch.cuda._sleep(400 * 10**9),  # cycles: some minutes
}
