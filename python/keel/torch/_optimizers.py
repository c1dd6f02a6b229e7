"""What an optimizer's own state_dict and load_state_dict do not keep exactly."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Optimizer) -> torch.Tensor:
    values = (value for group in optimizer.param_groups for _, value in sorted(group.items()))
    return torch.tensor([v for v in values if isinstance(v, float)], dtype=torch.float64, device="cpu")


def load(optimizer: Optimizer, saved: Any, members: list[list[torch.Tensor]]) -> None:
    """`members` are each group's parameters when it was saved: a script may add groups as it trains."""
    groups = optimizer.param_groups
    groups[:] = [*groups, *({} for _ in members)][: len(members)]
    for group, parameters in zip(groups, members, strict=True):
        group["params"] = parameters
    optimizer.load_state_dict(saved)
    # Loading makes new groups, and the script may be setting the learning rate through the old ones.
    if optimizer.param_groups is not groups:
        for group, loaded in zip(groups, [dict(new) for new in optimizer.param_groups], strict=True):
            group.clear()
            group.update(loaded)
        optimizer.param_groups = groups
    if isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys():
        _undo_casts(optimizer, saved)


def _undo_casts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loading casts an optimizer's state to its parameters' type, which loses a float32 state's bits."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for parameter, number in zip(parameters_of(optimizer), numbers, strict=False):
        for name, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                optimizer.state[parameter][name] = value


class Gradients:
    """Tells gradients that an optimizer has used, which need no saving, from those being accumulated."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._used: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in optimizers]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        for parameter in parameters_of(optimizer):
            if (gradient := parameter.grad) is not None:
                self._used[parameter] = weakref.ref(gradient), gradient._version

    def save(self, parameter: torch.Tensor) -> torch.Tensor | bool:
        """The gradient if it matters, else whether there is one."""
        if (gradient := parameter.grad) is None:
            return False
        used, version = self._used.get(parameter, (None, 0))
        spent = used is not None and used() is gradient and version == gradient._version
        return True if spent or not (gradient.is_sparse or gradient.any()) else gradient

    @staticmethod
    def load(parameter: torch.Tensor, saved: torch.Tensor | bool) -> None:
        if isinstance(saved, bool):
            parameter.grad = torch.zeros_like(parameter) if saved else None
        else:
            parameter.grad = saved
