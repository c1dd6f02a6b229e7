"""Runs the `check_` functions of the modules named on the command line, in order, on every rank."""

import importlib
import sys
import warnings

import torch.distributed as dist

import keel.torch  # noqa: F401

warnings.simplefilter("ignore", FutureWarning)  # Deprecated spellings are checked too.
dist.init_process_group("keel")
for module in sys.argv[1:]:
    for name, check in list(vars(importlib.import_module(module)).items()):
        if name.startswith("check_"):
            check()
            dist.barrier()
            print(f"passed {module}.{name}", flush=True)
dist.destroy_process_group()
