"""Keeps DistributedDataParallel the same on survivors and replacements.

Left alone, DDP all-reduces one large bucket in its first step and lays its buckets out again in the second,
so a replacement's collectives would not match the survivors'. Here the layout is fixed before the first
step. A step that a fault cut short leaves the reducer half-way, so a survivor gets a new one.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from keel import _job, _lib
from keel.torch._backend import backend_of

# Each wrapper, oldest first, with the parameters that were trainable when it was made: it reduces those.
_made: weakref.WeakKeyDictionary[DistributedDataParallel, set[torch.Tensor]] = weakref.WeakKeyDictionary()


def _note(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        _made[parent] = {parameter for parameter in child.parameters() if parameter.requires_grad}


_verify = c10d._verify_params_across_processes


def _verify_unless_recorded(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> None:
    """After a resume, DDP's check compares this model with the checkpoint's, and would blame rank 0.

    Loading the state tells whether the two fit, and names what does not.
    """
    try:
        _verify(group, *arguments, **keywords)
    except RuntimeError as error:
        differs = "appears not to match" in str(error) or "expects same model" in str(error)
        if not (
            differs and backend_of(group) and _lib.library().keel_binding_replaying(_job.current().handle)
        ):
            raise


def register() -> None:
    # Scripts may list only the inner module in their state, so wrappers are noted as they are made.
    torch.nn.modules.module.register_module_module_registration_hook(_note)
    dist._verify_params_across_processes = _verify_unless_recorded  # type: ignore[attr-defined, assignment]


def _reverse(layout: torch.Tensor, is_order: bool) -> None:
    """The reducer broadcasts the parameters' order with a count behind it, and then the buckets' sizes."""
    items = layout[:-1] if is_order else layout
    items.copy_(items.flip(0))


@contextlib.contextmanager
def _as_when_made(ddp: DistributedDataParallel) -> Iterator[None]:
    changed = [p for p in ddp.module.parameters() if p.requires_grad != (p in _made[ddp])]
    for parameter in changed:
        parameter.requires_grad_(not parameter.requires_grad)
    yield
    for parameter in changed:
        parameter.requires_grad_(not parameter.requires_grad)


class Replica:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        self.ranks = dist.get_process_group_ranks(ddp.process_group)
        self._reduced: list[torch.Tensor] = []
        self._used: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def reset(self) -> None:
        """Bring the wrapper to the one state in which every process begins a run of steps."""
        ddp = self.ddp
        hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
        ddp._remove_autograd_hooks()
        with _as_when_made(ddp):
            parameters, sparse = ddp._build_params_for_reducer()
            names = ddp._build_debug_param_to_name_mapping(parameters)
            ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
            if ddp.find_unused_parameters and not ddp.static_graph:
                self._watch_use(parameters)
        self._add_hook(hook_name)
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        self._fix_buckets()

    def _watch_use(self, parameters: list[torch.Tensor]) -> None:
        """The reducer notes which parameters got gradients under no_sync, but does not show that."""
        self.close()
        self._reduced, self._used = parameters, set()
        note = _disable_dynamo(lambda number, parameter: self._note_use(number, parameter))
        for number, parameter in enumerate(parameters):
            self._hooks.append(parameter.register_post_accumulate_grad_hook(functools.partial(note, number)))

    def _note_use(self, number: int, parameter: torch.Tensor) -> None:
        if self.ddp.require_forward_param_sync:  # The last forward pass was outside no_sync.
            self._used.clear()
        elif parameter.grad is not None:
            self._used.add(number)

    def save(self) -> list[int]:
        return sorted(self._used)

    def load(self, used: list[int]) -> None:
        """Call this once the gradients are back: the reducer's hook looks at them."""
        self._used = set(used if self._reduced else ())
        for number in self._used:
            self.ddp.reducer._autograd_hook(number)  # type: ignore[attr-defined]

    def _add_hook(self, name: str) -> None:
        ddp = self.ddp
        if ddp._comm_hooks:
            hook, state = ddp._comm_hooks[0]
            c10d._register_comm_hook(ddp.reducer, state, hook)
        elif name.startswith("BuiltinCommHookType."):
            ddp._register_builtin_comm_hook(getattr(c10d.BuiltinCommHookType, name.partition(".")[2]))
        elif ddp.gradient_as_bucket_view:
            # Without a hook, the reducer divides a gradient that is a view of its bucket, and multiplies
            # one that has been restored by the reciprocal. The two round differently.
            ddp._register_builtin_comm_hook(c10d.BuiltinCommHookType.ALLREDUCE)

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
    return [Replica(ddp) for ddp in _made if hasattr(ddp, "reducer")]
