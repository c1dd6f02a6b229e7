"""Wrappers for what a script puts in `state`."""

import dataclasses
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keel.torch import _dtensors, _given


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Replicated:
    inner: Stateful
    ranks: tuple[int, ...] | None


def replicated(stateful: Stateful, ranks: Iterable[int] | dist.ProcessGroup | None = None) -> Replicated:
    """Declare that an entry of `state` has the same tensors on several ranks: each saves only a slice.

    `ranks` are global ranks or a process group, with this rank among them; by default, all.
    The parameters of DistributedDataParallel, and their optimizer state, need no declaration.
    """
    if isinstance(ranks, dist.ProcessGroup):
        ranks = dist.get_process_group_ranks(ranks)
    return Replicated(stateful, None if ranks is None else tuple(map(operator.index, ranks)))


def form_of(value: object) -> str:
    """What a checkpoint must agree with."""
    if isinstance(value, torch.Tensor):
        sharding = f" {_dtensors.sharding_of(value)}" if _dtensors.is_dtensor(value) else ""
        return f"{value.dtype} {list(value.shape)}{sharding}"
    numpy = sys.modules.get("numpy")
    return f"{value.dtype} {list(value.shape)}" if numpy and isinstance(value, numpy.ndarray) else "a value"


def _refuse_stateful(path: str, value: object) -> None:
    """Inside a container, a meter or a frozen module does no harm."""
    if isinstance(value, torch.nn.Module):
        trains = any(parameter.requires_grad for parameter in value.parameters())
    else:
        trains = isinstance(value, Optimizer | LRScheduler)
    if trains or ("." not in path and isinstance(value, Stateful)):
        raise TypeError(f"{path!r} has its own state_dict: put it in `state` itself, not in State")


class State:
    """Tensors and plain values to protect, as attributes: `extra = State(best=math.inf); extra.best = loss`.

    A tensor, array, container, random generator or plain object given here, or inside what is, is restored
    in place, so other names for it stay valid. Whatever is assigned later comes back as a copy.
    """

    __slots__ = ("__dict__", "_forms", "_originals")

    def __init__(self, **values: Any) -> None:
        for name in values:
            if hasattr(State, name):
                raise ValueError(f"{name!r} cannot name a value of State")
        self._originals = _given.survey(values, _refuse_stateful)
        self._forms = {name: form_of(value) for name, value in values.items()}
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def state_dict(self) -> dict[str, Any]:
        values = dict(vars(self))
        for name, value in values.items():
            if isinstance(value, Optimizer | LRScheduler):
                raise TypeError(
                    f"{name!r} in State would come back as a copy, tied to copies of the parameters; "
                    "make every optimizer and scheduler before the loop, and put it in `state` itself"
                )
        kept = _given.places(self._originals, values)
        trainable = [tensor for tensor in _given.tensors_in(values) if _is_trainable(tensor)]
        return {
            "values": values,
            "original": list(kept),
            "inside": kept,
            "trainable": trainable,
            "forms": self._forms,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        kept = state_dict.get("inside") or {name: {} for name in state_dict["original"]}
        for tensor in state_dict.get("trainable", ()):  # These very objects are among the values.
            tensor.requires_grad_()
        values = _given.restore(self._originals, kept, state_dict["values"])
        vars(self).clear()
        vars(self).update(values)


def _is_trainable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def trainable_among(values: Iterable[object]) -> list[Any]:
    """The tensors that gather gradients, also those that a State was given."""
    inner = (_given.each(value._originals) if isinstance(value, State) else (value,) for value in values)
    return [value for values in inner for value in values if _is_trainable(value)]
