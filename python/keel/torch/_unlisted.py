"""What a script has in its variables and has left out of `state`, where no comparison would show the loss.

Things are known by their paths. One that another process lacks is passed over. Modules and tensors are held
weakly, since a script may drop one to free its memory.
"""

import functools
import pickle
import types
import weakref
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from keel.torch import _given, _plain, _side
from keel.torch._data import drift, generators, parts, values
from keel.torch._members import Members

_MOST_KEPT = 16 << 20
_ENTERED = (
    *(dict, list, tuple, types.SimpleNamespace, types.FunctionType, types.MethodType, functools.partial),
    *(Module, LRScheduler, DataLoader, Dataset, Sampler),
)


def _look_through(roots: Mapping[str, object]) -> dict[str, Any]:
    """What a library keeps in its own objects, such as a logger's generator, is not the script's state."""
    return dict(parts.walk(roots, lambda kind: issubclass(kind, _ENTERED) or parts.is_the_scripts(kind)))


def _sample(tensor: torch.Tensor) -> bytes:
    """As bytes, since NaN equals nothing."""
    return values.bytes_of(torch.atleast_1d(tensor.detach())[(0,) * (tensor.ndim - 1)][:64].cpu())


class _Tensors:
    """Each is saved from its first change on, so that what is frozen costs next to nothing."""

    def __init__(self, tensors: list[torch.Tensor], *, keep: bool) -> None:
        self._tensors = weakref.WeakValueDictionary(enumerate(tensors))
        self._first = {n: t.detach().to("cpu", copy=True) for n, t in enumerate(tensors) if keep}
        self._versions = [tensor._version for tensor in tensors]
        self._samples = {n: (tensors[n].dtype, _sample(tensors[n])) for n in (0, len(tensors) - 1)}
        self._changed: set[int] = set()

    def _look(self, listed: Container[int]) -> dict[int, torch.Tensor]:
        """Those that have changed, but for the ones that an entry saves."""
        present = {n: t for n, t in self._tensors.items() if n not in listed and _plain.storage_of(t)}
        self._changed.update(n for n, tensor in present.items() if tensor._version != self._versions[n])
        for n, (dtype, sample) in self._samples.items():
            end = None if n in self._changed else present.get(n)
            # Writes through `.data` count no version, so the others may have had them too.
            if end is not None and end.numel() and end.dtype == dtype and _sample(end) != sample:
                self._changed.update(present)
        return {n: tensor for n, tensor in present.items() if n in self._changed}

    def save(self, saved: Container[int]) -> dict[int, torch.Tensor | None]:
        """None stands for one that an entry saves."""
        listed = {n: None for n, t in self._tensors.items() if _plain.storage_of(t) and t.data_ptr() in saved}
        return {**listed, **self._look(listed)}

    def load(self, saved: Mapping[int, torch.Tensor | None]) -> bool:
        """Whether all could go back."""
        wanted = {n: self._first.get(n) for n in self._look(saved)}
        for n, value in {**wanted, **saved}.items():
            tensor = self._tensors.get(n)
            if value is not None and tensor is not None and value.shape == tensor.shape:
                tensor.detach().copy_(value)
        return all(value is not None for value in wanted.values())


def _outermost(modules: Mapping[str, Module]) -> dict[str, Module]:
    inner = {id(child) for module in modules.values() for child in module.children()}
    return {path: module for path, module in modules.items() if id(module) not in inner}


def _held(modules: Iterable[Module], *tables: str) -> Iterator[torch.Tensor]:
    """A script's class may have given `parameters` another meaning."""
    return (t for m in modules for table in tables for t in getattr(m, table).values() if t is not None)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return bool(_plain.storage_of(tensor) and tensor.numel() and _given.can_refill(tensor))


def _tensors(modules: Mapping[str, Module], listed: list[Module], members: Members) -> dict[str, _Tensors]:
    groups: dict[str, Iterable[torch.Tensor]] = {
        f"trained tensor {number}": [parameter] for parameter, number in members.numbers.items()
    }
    for path, module in _outermost(modules).items():
        groups[f"the parameters of {path}"] = _held(module.modules(), "_parameters")
        groups[f"the buffers of {path}"] = _held(module.modules(), "_buffers")
    taken, room, found = set(map(id, _held(listed, "_parameters", "_buffers"))), _MOST_KEPT, {}
    for name, group in groups.items():
        if own := {id(t): t for t in group if id(t) not in taken and _is_ordinary(t)}:
            taken.update(own)
            size = sum(tensor.nbytes for tensor in own.values())
            found[name] = _Tensors(list(own.values()), keep=size <= room)
            room -= size if size <= room else 0
    return found


def _is_module(value: object) -> bool:
    """Its class may not have called Module.__init__."""
    return issubclass(type(value), Module) and "_modules" in vars(value)


class Unlisted:
    def __init__(
        self, variables: Mapping[str, object], entries: Mapping[str, object], members: Members
    ) -> None:
        # An entry with a state_dict of its own making answers for what it reaches: it may hand over copies,
        # or a position from which it winds a generator forward.
        reached = _look_through({name: e for name, e in entries.items() if not isinstance(e, Module)})
        listed = [*members.modules, *(m for r in reached.values() if _is_module(r) for m in r.modules())]
        known = set(map(id, (*members.found, *members.scalers, *listed, *reached.values())))
        found = _look_through(dict(sorted(variables.items())))
        left_out = {path: value for path, value in found.items() if id(value) not in known}

        def each(kind: type) -> dict[str, Any]:
            return {path: value for path, value in left_out.items() if issubclass(type(value), kind)}

        modules = {path: value for path, value in left_out.items() if _is_module(value)}
        self.holders = weakref.WeakValueDictionary(
            {f"{path} {type(one).__name__}": one for path, one in (modules | each(LRScheduler)).items()}
        )
        """Those whose attributes are to go back. An edited script may have another class at a path."""
        self._modules = weakref.WeakValueDictionary(modules)
        self._modes = {path: one.training for path, one in modules.items() if "training" in vars(one)}
        self._scalers, self._tensors = each(GradScaler), _tensors(modules, listed, members)
        inside = set(map(id, _look_through(entries).values())) if each(Optimizer) else set()
        self._optimizers = weakref.WeakValueDictionary(
            {path: one for path, one in each(Optimizer).items() if id(one) not in inside}
        )
        # One that is seeded otherwise in each process, as by the clock, is meant to differ.
        private = {path: value for path, value in left_out.items() if generators.is_private(value)}
        self._generators = {
            f"{path} {zlib.crc32(pickle.dumps(state))}": private[path]
            for path, state in generators.save(private).items()
        }

    def _is_lost(self, optimizer: Optimizer, saved: Container[int]) -> bool:
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        tensors = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
        tensor = next(filter(_plain.storage_of, tensors), None)
        return tensor is not None and tensor.data_ptr() not in saved

    def save(self, saved: Container[int], stepped: Container[Optimizer]) -> dict[str, Any]:
        """`saved` has the addresses of the entries' tensors."""
        return {
            "generators": generators.save(self._generators),
            "scalers": {
                path: (one.state_dict(), _side.save_scaler(one)) for path, one in self._scalers.items()
            },
            "switched": [
                p for p, m in self._modules.items() if p in self._modes and m.training != self._modes[p]
            ],
            "tensors": {name: found for name, group in self._tensors.items() if (found := group.save(saved))},
            "lost": [
                path for path, one in self._optimizers.items() if one in stepped and self._is_lost(one, saved)
            ],
        }

    def load(self, saved: dict[str, Any], *, resized: bool) -> None:
        """Before the entries are loaded, which know better."""
        if not resized:
            generators.load(self._generators, saved["generators"])
        for path in self._scalers.keys() & saved["scalers"].keys():
            state, device = saved["scalers"][path]
            if state:
                self._scalers[path].load_state_dict(state)
                _side.load_scaler(self._scalers[path], device)
        for path, module in self._modules.items():
            if path in self._modes:
                module.training = self._modes[path] != (path in saved["switched"])
        lost = [
            name for name, group in self._tensors.items() if not group.load(saved["tensors"].get(name, {}))
        ]
        for name in *lost, *(f"the optimizer {path}" for path in saved["lost"]):
            drift.report(f"has unprotected state: {name} cannot go back", "list it in `state`")
