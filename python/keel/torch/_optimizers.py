"""What an optimizer's own state_dict and load_state_dict do not keep exactly."""

import contextlib
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from keel.torch import _dtensors, _lookup
from keel.torch._state import form_of


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Optimizer) -> torch.Tensor:
    values = (value for group in optimizer.param_groups for _, value in sorted(group.items()))
    return torch.tensor([v for v in values if isinstance(v, float)], dtype=torch.float64, device="cpu")


def _is_zero(optimizer: Optimizer) -> bool:
    return _lookup.is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def state_of(optimizer: Any) -> Any:
    """ZeRO's own state_dict wants all state gathered on one rank. Each rank's part is saved instead."""
    if not _is_zero(optimizer):
        return optimizer.state_dict()
    if optimizer._overlap_with_ddp:
        raise TypeError("Keel cannot protect a ZeroRedundancyOptimizer with overlap_with_ddp=True")
    own = {optimizer._param_to_index[parameter]: state for parameter, state in optimizer.optim.state.items()}
    return Optimizer.state_dict(optimizer) | {"state": own, "shards": optimizer.world_size}


def _load_zero(zero: Any, saved: Any) -> None:
    if saved["shards"] != zero.world_size:
        raise ValueError(
            f"its state is sharded over {zero.world_size} ranks now, but over {saved['shards']} in the "
            "checkpoint; shards need the same world size"
        )
    for group, settings in zip(zero.param_groups, saved["param_groups"], strict=True):
        parameters = group["params"]
        group.clear()
        group.update(settings, params=parameters)
    if len(zero.optim.param_groups) != len(zero.param_groups):
        zero._clear_cache()
        zero._init_local_optimizer()
        zero._build_param_buckets()
    zero._sync_param_groups(zero.param_groups, zero.optim.param_groups)
    zero.optim.state.clear()
    zero.optim.state.update({zero._index_to_param[number]: state for number, state in saved["state"].items()})


def load(optimizer: Optimizer, saved: Any, members: list[list[torch.Tensor]]) -> None:
    """`members` are each group's parameters when it was saved: a script may add groups as it trains."""
    groups = optimizer.param_groups
    groups[:] = [*groups, *({} for _ in members)][: len(members)]
    for group, parameters in zip(groups, members, strict=True):
        group["params"] = parameters
    if _is_zero(optimizer):
        _load_zero(optimizer, saved)
        return
    pinned = _pinned(optimizer)
    inner = [value for value in _lookup.held_by(optimizer) if isinstance(value, Optimizer)]
    held = [(holder, holder.param_groups) for holder in (*inner, optimizer)]
    with getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)():
        optimizer.load_state_dict(saved)
    for holder, old in held:
        _keep_groups(holder, old)
    if isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys():
        _undo_casts(optimizer, saved)
    _refill_pinned(optimizer, pinned)


def _keep_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Loading makes new groups, but the script, or a wrapper, may set the learning rate through the old."""
    if list(map(id, optimizer.param_groups)) != list(map(id, groups)):
        for group, loaded in zip(groups, [dict(new) for new in optimizer.param_groups], strict=True):
            group.clear()
            group.update(loaded)
        optimizer.param_groups = groups


def _tables(optimizer: Optimizer) -> dict[object, dict[Any, Any]]:
    """The groups by number, and the parameters' states."""
    states = ((key, values) for key, values in optimizer.state.items() if isinstance(values, dict))
    return dict([*enumerate(optimizer.param_groups), *states])


def _pinned(optimizer: Optimizer) -> list[tuple[object, object, torch.Tensor]]:
    """A compiled step is tied to these very tensors. New ones would soon use up its recompilations."""
    tables = _tables(optimizer).items()
    items = ((owner, key, value) for owner, table in tables for key, value in table.items())
    return [item for item in items if hasattr(item[2], "_dynamo_static_input_type")]


def _refill_pinned(optimizer: Optimizer, pinned: list[tuple[object, object, torch.Tensor]]) -> None:
    tables = _tables(optimizer)
    for owner, key, tensor in pinned:
        loaded = tables.get(owner, {}).get(key)
        if isinstance(loaded, torch.Tensor) and form_of(loaded) == form_of(tensor):
            tables[owner][key] = tensor
            tensor.detach().copy_(loaded)


def _undo_casts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loading may cast an optimizer's state to its parameters' type, and lose a float32 state's bits."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for parameter, number in zip(parameters_of(optimizer), numbers, strict=False):
        for name, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][name] = value


def _version_of(gradient: torch.Tensor) -> tuple[int, int]:
    """FSDP adds to a DTensor's local part, which has a count of its own."""
    return gradient._version, _dtensors.local(gradient)._version


class Gradients:
    """Tells gradients that an optimizer has used, which need no saving, from those being accumulated."""

    def __init__(self, parameters: Container[torch.Tensor]) -> None:
        self._parameters = parameters
        self._used: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], tuple[int, int]]] = {}
        note = _disable_dynamo(lambda optimizer, *_: self._note_step(optimizer))
        self._hook = register_optimizer_step_post_hook(note)  # For all: wrappers hide their optimizers.
        self.stepped: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._hook.remove()

    def _note_step(self, optimizer: Optimizer) -> None:
        self.stepped[optimizer] = None
        for parameter in parameters_of(optimizer):
            if parameter in self._parameters and (gradient := parameter.grad) is not None:
                self._used[parameter] = weakref.ref(gradient), _version_of(gradient)

    def save(self, parameter: torch.Tensor) -> torch.Tensor | bool:
        """The gradient if it matters, else whether there is one."""
        if (gradient := parameter.grad) is None:
            return False
        used, version = self._used.get(parameter, (None, None))
        spent = used is not None and used() is gradient and version == _version_of(gradient)
        if gradient.is_sparse:  # Dense zeros in its place would make all later sums dense.
            return torch.zeros_like(gradient) if spent else gradient
        return True if spent or not _dtensors.local(gradient).any() else gradient

    @staticmethod
    def load(parameter: torch.Tensor, saved: torch.Tensor | bool) -> None:
        if isinstance(saved, bool):
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype) if saved else None
        else:
            parameter.grad = saved
