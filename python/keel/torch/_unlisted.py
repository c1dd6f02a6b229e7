"""What a script has in its variables and has left out of `state`, where no comparison would show the loss.

Things are known by their paths. One that another process lacks is passed over.
"""

import functools
import pickle
import types
import zlib
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from keel import _job
from keel.torch import _given, _plain, _side
from keel.torch._data import drift, generators, parts
from keel.torch._members import Members

_MOST_KEPT = 16 << 20
_ENTERED = (
    *(dict, list, tuple, types.SimpleNamespace, types.FunctionType, types.MethodType, functools.partial),
    *(Module, LRScheduler, DataLoader, Dataset, Sampler),
)


def _look_through(roots: Mapping[str, object]) -> dict[str, Any]:
    """What a library keeps in its own objects, such as a logger's generator, is not the script's state."""
    return dict(parts.walk(roots, lambda kind: issubclass(kind, _ENTERED) or parts.is_the_scripts(kind)))


class _Tensors:
    """Saved from their first change on, so that a frozen model costs next to nothing."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        is_small = sum(tensor.nbytes for tensor in tensors) <= _MOST_KEPT
        self._first = [tensor.detach().clone() for tensor in tensors] if is_small else None
        self._versions = [tensor._version for tensor in tensors]
        self._samples = [sample.clone() for sample in self._sample()]
        self._changed = False

    def _sample(self) -> list[torch.Tensor]:
        """Writes through `.data` count no version."""
        ends = (tensor.detach() for tensor in dict.fromkeys((self.tensors[0], self.tensors[-1])))
        return [(end[(0,) * (end.ndim - 1)][:64] if end.ndim else end) for end in ends]

    def have_changed(self) -> bool:
        self._changed = (
            self._changed
            or self._versions != [tensor._version for tensor in self.tensors]
            or not all(
                torch.equal(a.to(b.device), b) for a, b in zip(self._samples, self._sample(), strict=True)
            )
        )
        return self._changed

    def load(self, saved: list[torch.Tensor | None] | None) -> bool:
        """Whether they could go back. Without `saved`, they had not changed yet."""
        if saved is None and not self.have_changed():
            return True
        self._changed = True
        if (values := saved or self._first) is None:
            return False
        with torch.no_grad():
            for tensor, value in zip(self.tensors, values, strict=False):
                if value is not None and value.shape == tensor.shape:
                    tensor.copy_(value)
        return True


def _outermost(modules: Mapping[str, Module]) -> dict[str, Module]:
    inner = {id(child) for module in modules.values() for child in module.children()}
    return {path: module for path, module in modules.items() if id(module) not in inner}


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return bool(_plain.storage_of(tensor) and tensor.numel() and _given.can_refill(tensor))


def _tensors(modules: Mapping[str, Module], members: Members) -> dict[str, _Tensors]:
    groups: dict[str, Iterable[torch.Tensor]] = {}
    for path, module in _outermost(modules).items():
        groups |= {
            f"the parameters of {path}": module.parameters(),
            f"the buffers of {path}": module.buffers(),
        }
    groups |= {f"trained tensor {number}": [parameter] for parameter, number in members.numbers.items()}
    taken = {
        id(tensor) for m in members.modules for tensor in (*m._parameters.values(), *m._buffers.values())
    }
    found = {}
    for name, group in groups.items():
        own = [t for t in group if id(t) not in taken and _is_ordinary(t)]
        taken.update(map(id, own))
        if own:
            found[name] = _Tensors(own)
    return found


class Unlisted:
    def __init__(
        self, variables: Mapping[str, object], entries: Mapping[str, object], members: Members
    ) -> None:
        found = _look_through(dict(sorted(variables.items())))
        listed = set(map(id, (*members.found, *members.modules, *members.scalers)))
        left_out = {path: value for path, value in found.items() if id(value) not in listed}

        def each(kind: type) -> dict[str, Any]:
            return {path: value for path, value in left_out.items() if issubclass(type(value), kind)}

        self.holders = each(Module) | each(LRScheduler)
        """Those whose attributes are to go back."""
        self._modules = {path: one for path, one in each(Module).items() if "training" in vars(one)}
        self._scalers, self._tensors = each(GradScaler), _tensors(each(Module), members)
        # An entry may hand over copies of an optimizer's state.
        reached = set(map(id, _look_through(entries).values())) if each(Optimizer) else set()
        self._optimizers = {path: one for path, one in each(Optimizer).items() if id(one) not in reached}
        # One that is seeded otherwise in each process, as by the clock, is meant to differ.
        private = {path: value for path, value in found.items() if generators.is_private(value)}
        self._generators = {
            f"{path} {zlib.crc32(pickle.dumps(state))}": private[path]
            for path, state in generators.save(private).items()
        }

    def _is_lost(self, optimizer: Optimizer, saved: Container[int]) -> bool:
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        values = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
        tensor = next((value for value in values if _plain.storage_of(value)), None)
        return tensor is not None and tensor.data_ptr() not in saved

    def save(self, saved: Container[int], stepped: Container[Optimizer]) -> dict[str, Any]:
        """`saved` has the addresses of the entries' tensors."""
        return {
            "ranks": _job.current().size,
            "generators": generators.save(self._generators),
            "scalers": {
                path: (one.state_dict(), _side.save_scaler(one)) for path, one in self._scalers.items()
            },
            "training": {path: module.training for path, module in self._modules.items()},
            "tensors": {
                name: [None if tensor.data_ptr() in saved else tensor for tensor in group.tensors]
                for name, group in self._tensors.items()
                if group.have_changed()
            },
            "lost": [
                path for path, one in self._optimizers.items() if one in stepped and self._is_lost(one, saved)
            ],
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Before the entries are loaded, which know better."""
        if saved["ranks"] == _job.current().size:
            generators.load(self._generators, saved["generators"])
        for path in self._scalers.keys() & saved["scalers"].keys():
            state, device = saved["scalers"][path]
            if state:
                self._scalers[path].load_state_dict(state)
                _side.load_scaler(self._scalers[path], device)
        for path, module in self._modules.items():
            module.training = saved["training"].get(path, module.training)
        lost = [name for name, group in self._tensors.items() if not group.load(saved["tensors"].get(name))]
        for name in *lost, *(f"the optimizer {path}" for path in saved["lost"]):
            drift.report(f"has unprotected state: {name} cannot go back", "list it in `state`")
