"""One rank's tensor is longer than the others'. The job has to end here."""

import torch
import torch.distributed as dist


def check_sizes_that_differ():
    dist.all_reduce(torch.ones(5 if dist.get_rank() == 1 else 4))
