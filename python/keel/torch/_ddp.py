"""Keeps DistributedDataParallel the same on survivors and replacements.

Left alone, DDP all-reduces one large bucket in its first step and lays its buckets out again in the second,
so a replacement's collectives would not match the survivors'. Here the layout is fixed before the first
step. A step that a fault cut short leaves the reducer half-way, so a survivor gets a new one.
"""

import gc
import weakref

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from keel.torch._backend import backend_of

_made: list[weakref.ref[DistributedDataParallel]] = []


def _note(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel):
        _made.append(weakref.ref(parent))


def register() -> None:
    """Scripts may list only the inner module in their state, so wrappers are noted as they are made."""
    torch.nn.modules.module.register_module_module_registration_hook(_note)


def _reverse(layout: torch.Tensor, is_order: bool) -> None:
    """The reducer broadcasts the parameters' order with a count behind it, and then the buckets' sizes."""
    items = layout[:-1] if is_order else layout
    items.copy_(items.flip(0))


class Replica:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.parameters, self._sparse = ddp._build_params_for_reducer()
        self.is_everywhere = ddp.process_group.size() == dist.get_world_size()

    def reset(self) -> None:
        """Bring the wrapper to the one state in which every process begins a run of steps."""
        ddp = self.ddp
        hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
        ddp._remove_autograd_hooks()
        for parameter in self.parameters:
            parameter.requires_grad_(True)
        names = ddp._build_debug_param_to_name_mapping(self.parameters)
        ddp._ddp_init_helper(self.parameters, self._sparse, names, ddp.static_graph)
        for hook, state in ddp._comm_hooks:
            c10d._register_comm_hook(ddp.reducer, state, hook)
        if hook_name.startswith("BuiltinCommHookType."):
            ddp._register_builtin_comm_hook(getattr(c10d.BuiltinCommHookType, hook_name.partition(".")[2]))
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        self._fix_buckets()

    def _fix_buckets(self) -> None:
        """Have the one rebuild happen now, with the last parameters first, as their gradients come first."""
        reducer, backend = self.ddp.reducer, backend_of(self.ddp.process_group)
        reducer._push_all_rebuilt_params()
        if backend is None:
            reducer._rebuild_buckets()
            return
        turns = iter((True, False))
        backend.answer_broadcast = lambda layout: _reverse(layout, next(turns))
        try:
            reducer._rebuild_buckets()
        finally:
            backend.answer_broadcast = None


def replicas() -> list[Replica]:
    """The wrappers in use, oldest first."""
    if len(_made) > 1:
        gc.collect()  # Discarded ones must be gone in every process alike.
    alive = dict.fromkeys(reference() for reference in _made)
    return [Replica(ddp) for ddp in alive if ddp is not None and hasattr(ddp, "reducer")]
