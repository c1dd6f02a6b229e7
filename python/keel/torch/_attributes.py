"""What the loop changes in a module or its like, and no state_dict has: counters, rates, hidden states.

A flag may stand for something that cannot be saved, such as a large cache or a hook. A replacement must not
get the one without the other. So an object with such a change is let be, and so are the modules around it.
"""

import collections
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from keel.torch import _given, _lookup, _plain

_BUFFER = "_buffers."  # Before the name of a non-persistent buffer.
_OF_MODULES = frozenset(vars(Module()))
_OF_OPTIMIZERS = frozenset(("state", "param_groups", "defaults"))
_HOOKS = "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_MISSING = object()

Changes = tuple[dict[str, Any], _given.Places, list[str]]
"""The changed values, the places of those changed in place, and the names that were deleted."""


def _is_machinery(holder: object) -> bool:
    return (
        isinstance(holder, DistributedDataParallel)
        or _lookup.is_a(holder, "torch.jit._script", "ScriptModule")
        or _lookup.is_a(holder, "torch._dynamo.eval_frame", "OptimizedModule")
        or _lookup.is_a(holder, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    )


class _Holder:
    def __init__(self, holder: Any, judge: _plain.Judge) -> None:
        self.holder = holder
        self._is_module = isinstance(holder, Module)
        self._not_own = _OF_MODULES if self._is_module else _OF_OPTIMIZERS
        self._first = self._values()
        self._count = len(vars(holder))
        rich = {name: value for name, value in self._first.items() if not _plain.is_constant(value)}
        plain = {name: value for name, value in rich.items() if judge.is_plain(value)}
        self._originals = {name: _plain.Original(value) for name, value in plain.items()}
        self._given = _given.survey(plain, lambda *_: None)
        self._places = _given.places(self._given, plain)
        kinds = dict, list, set, collections.deque
        self._others = [
            value for name, value in rich.items() if name not in plain and isinstance(value, kinds)
        ]
        self._others += [vars(holder)[name] for name in _HOOKS if self._is_module]
        self._lengths = list(map(len, self._others))

    def _values(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self.holder).items() if name not in self._not_own}
        for name in self.holder._non_persistent_buffers_set if self._is_module else ():
            values[_BUFFER + name] = self.holder._buffers.get(name)
        return values

    def _may_be_assigned(self) -> bool:
        """The quick look that most modules get away with."""
        present = vars(self.holder)
        if len(present) != self._count or (self._is_module and self.holder._non_persistent_buffers_set):
            return True
        return any(map(operator.is_not, map(present.get, self._first), self._first.values()))

    def _is_passing(self, name: str, value: object) -> bool:
        """The next forward pass makes it anew: a large activation, or a weight under a norm or a mask."""
        if not (self._is_module and isinstance(value, torch.Tensor)):
            return False
        is_derived = any(name + suffix in self.holder._parameters for suffix in ("_g", "_orig"))
        return is_derived or (value.grad_fn is not None and value.nbytes > _plain.MOST_BYTES)

    def changed(self) -> dict[str, Any]:
        found = {name: first.value for name, first in self._originals.items() if first.has_changed()}
        if self._may_be_assigned():
            values = dict.fromkeys(self._first, _MISSING) | self._values()
            for name, value in values.items():
                if value is not self._first.get(name, _MISSING) and not self._is_passing(name, value):
                    found[name] = value
        return found

    def has_grown(self) -> bool:
        return list(map(len, self._others)) != self._lengths

    def describe(self, changed: dict[str, Any]) -> Changes:
        values = {name: value for name, value in changed.items() if value is not _MISSING}
        return values, _given.places(self._given, values), [name for name in changed if name not in values]

    def _set(self, name: str, value: Any) -> None:
        table = vars(self.holder)
        if self._is_module and name.startswith(_BUFFER):
            table, name = self.holder._buffers, name.removeprefix(_BUFFER)
            names = self.holder._non_persistent_buffers_set
            (names.discard if value is _MISSING else names.add)(name)
        if value is _MISSING:
            table.pop(name, None)
        else:
            table[name] = value

    def undo(self) -> None:
        changed = self.changed()
        copies = {
            name: _plain.copy_of(first.copy) for name, first in self._originals.items() if name in changed
        }
        refilled = _given.restore(self._given, self._places, copies)
        for name in changed:
            self._set(name, refilled.get(name, self._first.get(name, _MISSING)))

    def load(self, changes: Changes) -> None:
        values, kept, deleted = changes
        for name, value in (
            _given.restore(self._given, kept, values) | dict.fromkeys(deleted, _MISSING)
        ).items():
            self._set(name, value)


class Attributes:
    def __init__(self, holders: Mapping[Any, object], parameters: Iterable[torch.Tensor]) -> None:
        """A holder's key is the same in every process."""
        self._parameters = parameters
        judge = _plain.Judge(parameters)
        self._holders = {key: _Holder(one, judge) for key, one in holders.items() if not _is_machinery(one)}

    def save(self) -> dict[object, Changes | None]:
        """For the holders that have changed. None for those that are let be."""
        judge = _plain.Judge(self._parameters)
        saved: dict[object, Changes | None] = {}
        for key, holder in self._holders.items():
            if holder.has_grown():
                saved[key] = None
            elif changed := holder.changed():
                changes = holder.describe(changed)
                saved[key] = changes if judge.is_plain(changes[0]) else None
        if let_be := {id(self._holders[key].holder) for key, changes in saved.items() if changes is None}:
            for key, described in saved.items():
                module = self._holders[key].holder
                if (
                    described
                    and isinstance(module, Module)
                    and not let_be.isdisjoint(map(id, module.modules()))
                ):
                    saved[key] = None
        return saved

    def undo(self, saved: Mapping[object, Changes | None]) -> None:
        """Before the entries are loaded, which may set attributes too."""
        for key, now in self.save().items():
            if saved.get(key, now) is not None:
                self._holders[key].undo()

    def load(self, saved: Mapping[object, Changes | None]) -> None:
        for key, changes in saved.items():
            if changes and key in self._holders:
                self._holders[key].load(changes)
