"""What the loop changes in a module or its like, and no state_dict has: counters, rates, hidden states.

A flag may stand for something that cannot be saved, such as a large cache or a hook. A replacement must not
get the one without the other. So an object with such a change is let be, and so are the modules around it.
"""

import collections
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from keel.torch import _given, _lookup, _plain
from keel.torch._data import parts

_BUFFER = "_buffers."  # Before the name of a non-persistent buffer.
_OF_MODULES = frozenset(vars(Module()))
_OF_OPTIMIZERS = frozenset(("state", "param_groups", "defaults"))
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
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


def _is_helper(value: object) -> bool:
    kind = type(value)
    return not issubclass(kind, Module | torch.Tensor | type) and parts.is_the_scripts(kind)


def _count_built(helper: object) -> int:
    """How many of its attributes hold more than a number or a string."""
    return sum(not _plain.is_scalar(value) for _, value in parts.attributes_of(helper))


class _Holder:
    def __init__(self, holder: Any, judge: _plain.Judge) -> None:
        self._find = weakref.ref(holder)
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
        others = [value for name, value in rich.items() if name not in plain]
        self._containers = [value for value in others if issubclass(type(value), kinds)]
        self._containers += [vars(holder)[name] for name in _HOOKS if self._is_module]
        self._helpers = [value for value in others if self._is_module and _is_helper(value)]
        self._tables = [
            value
            for name, value in rich.items()
            if name not in plain and not name.startswith(_BUFFER) and _plain.is_table(value)
        ]
        self._marks = self._mark()

    @property
    def holder(self) -> Any:
        return self._find()

    def _mark(self) -> list[int]:
        """Of what cannot be saved."""
        versions = (table._version for table in self._tables)
        children = len(vars(self.holder).get("_modules", ()))
        return [children, *map(len, self._containers), *map(_count_built, self._helpers), *versions]

    def _values(self) -> dict[str, Any]:
        values = {
            name: value for name, value in vars(self.holder).copy().items() if name not in self._not_own
        }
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
        return self._mark() != self._marks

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
        self._living = weakref.WeakValueDictionary({key: holders[key] for key in self._holders})

    def _hold(self) -> dict[object, Any]:
        """The holders that the script has not dropped. They live for as long as the result does."""
        living = dict(self._living.items())
        if len(living) != len(self._holders):
            self._holders = {key: self._holders[key] for key in living}
        return living

    def save(self) -> dict[object, Changes | None]:
        """For the holders that have changed. None for those that are let be."""
        living, judge = self._hold(), _plain.Judge(self._parameters)
        saved: dict[object, Changes | None] = {}
        for key, holder in self._holders.items():
            if holder.has_grown():
                saved[key] = None
            elif changed := holder.changed():
                changes = holder.describe(changed)
                saved[key] = changes if judge.is_plain(changes[0]) else None
        if let_be := {id(living[key]) for key, changes in saved.items() if changes is None}:
            for key, described in saved.items():
                module = living[key]
                if (
                    described
                    and isinstance(module, Module)
                    and not let_be.isdisjoint(map(id, module.modules()))
                ):
                    saved[key] = None
        return saved

    def undo(self, saved: Mapping[object, Changes | None]) -> None:
        """Before the entries are loaded, which may set attributes too."""
        living = self._hold()
        for key, now in self.save().items():
            if key in living and now is not None and saved.get(key, now) is not None:
                self._holders[key].undo()

    def load(self, saved: Mapping[object, Changes | None], *, resized: bool) -> None:
        """In a job of another size a module's are left out: they may follow from the rank or the size."""
        for key, holder in self._hold().items():
            if (changes := saved.get(key)) and not (resized and isinstance(holder, Module)):
                self._holders[key].load(changes)
