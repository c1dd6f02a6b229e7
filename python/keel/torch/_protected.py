"""All that must go back when a step is abandoned: the script's state, and what PyTorch keeps on the side."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from keel import _job, _lib
from keel.torch import _devices, _fitting, _optimizers
from keel.torch._assigned import Assigned
from keel.torch._attributes import Attributes
from keel.torch._catalogue import Catalogue
from keel.torch._dtensors import Meshes
from keel.torch._image import Reader, Writer, scope_of
from keel.torch._members import Members, unwrap
from keel.torch._sharing import Sharing
from keel.torch._side import Side
from keel.torch._state import Replicated, State, Stateful
from keel.torch._trust import Trust
from keel.torch._unlisted import Unlisted


def check(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of names and objects, not {type(state).__name__}")
    for name, entry in state.items():
        inner = entry.inner if isinstance(entry, Replicated) else entry
        if not isinstance(inner, Stateful):
            raise TypeError(
                f"state[{name!r}] is a {type(inner).__name__}, which has no state_dict and load_state_dict; "
                "wrap tensors and plain values in keel.torch.State"
            )


def _declared_scope(name: object, entry: Stateful | Replicated) -> int:
    if not isinstance(entry, Replicated):
        return _lib.OWN
    try:
        return _lib.REPLICATED if entry.ranks is None else scope_of(entry.ranks)
    except _lib.Error as error:
        raise ValueError(f"cannot protect state[{name!r}]: {error}") from None


def _is_resized(side: dict[str, Any]) -> bool:
    return side.get("ranks") != _job.current().size


class Protected:
    def __init__(self, state: Mapping[str, Stateful | Replicated], variables: Mapping[str, object]) -> None:
        """`variables` are the script's."""
        self._entries = {
            str(name): unwrap(entry.inner if isinstance(entry, Replicated) else entry)
            for name, entry in state.items()
        }
        self._scopes = {str(name): _declared_scope(name, entry) for name, entry in state.items()}
        self._optimizers = {n: e for n, e in self._entries.items() if isinstance(e, torch.optim.Optimizer)}
        self._listed = {id(optimizer): (name, "") for name, optimizer in self._optimizers.items()}
        for name, entry in self._entries.items():
            for path, module in entry.named_modules() if isinstance(entry, torch.nn.Module) else ():
                self._listed[id(module)] = name, path
        self._members = Members(self._entries.values())
        undeclared = {name: o for name, o in self._optimizers.items() if self._scopes[name] == _lib.OWN}
        self._sharing = Sharing(self._members, undeclared)
        self._side = Side(self._members)
        self._assigned = Assigned(self._members)
        self._unlisted = Unlisted(variables, self._entries, self._members)
        holders = dict(enumerate([*self._members.modules, *self._members.optimizers]))
        self._attributes = Attributes({**holders, **self._unlisted.holders}, self._members.parameters)
        self._checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._catalogue: Catalogue | None = None
        self._image: Writer | None = None
        self._mirror = _devices.Mirror()
        self._dirty = False
        for replica in self._members.replicas:
            replica.reset()

    def close(self) -> None:
        self._image = None
        self._side.close()
        for replica in self._members.replicas:
            replica.close()

    def begin_step(self) -> None:
        self._dirty = True

    def _reset(self) -> None:
        """Clear away what a step has left half done."""
        self._assigned.undo()
        if self._dirty:
            for replica in self._members.replicas:
                replica.reset()
            for sharded in self._members.sharded:  # Inner ones come first, as a root's reset needs.
                sharded.rest()
                sharded.reset()
        self._dirty = False

    def _state_of(self, name: str) -> Any:
        entry = self._entries[name]
        return _optimizers.state_of(entry) if name in self._optimizers else entry.state_dict()

    def _groups_of(self, name: str) -> list[list[int]] | None:
        if name not in self._optimizers:
            return None
        try:
            return [
                [self._members.numbers[p] for p in group["params"]]
                for group in self._optimizers[name].param_groups
            ]
        except KeyError:
            raise _lib.Error(
                f"state[{name!r}] has a parameter that was made inside the loop, "
                "so a replacement would lack it; make it before, in a module of state"
            ) from None

    def save(self) -> None:
        """Tell the library where the state is now."""
        for sharded in self._members.sharded:
            sharded.rest()
        image = Writer(self._sharing.addresses(), self._mirror, self._listed)
        image.add("names", {name: _fitting.kind_of(entry) for name, entry in self._entries.items()})
        for name, entry in self._entries.items():
            saved = self._state_of(name)
            exported = saved["values"] if isinstance(entry, State) else saved
            image.add(name, (saved, self._groups_of(name)), scope=self._scopes[name], exported=exported)
        self._sharing.add_comparisons(image)
        for optimizer in self._side.gradients.stepped:
            if optimizer not in self._checked:
                self._sharing.check_shards(image, optimizer)
                self._checked.add(optimizer)
        side = self._side.save()
        side["buffers"], side["attributes"] = self._assigned.buffers(), self._attributes.save()
        side["ranks"] = _job.current().size
        side["unlisted"] = self._unlisted.save(image.sizes, self._side.gradients.stepped)
        image.add("gradients and generators", side)
        self._assigned.note_memory()
        self._catalogue = image.register(self._catalogue)
        self._image = image  # Its addresses must stay valid: a bad page among them is mapped anew.

    def load(self) -> None:
        self._reset()
        library, handle = _lib.library(), _job.current().handle
        if library.keel_binding_saved_origin(handle):
            self._load_checkpoint(borrowed=library.keel_binding_saved_is_borrowed(handle))
        else:
            self._load_snapshot()
        self._assigned.note_memory()

    def _load_snapshot(self) -> None:
        reader = Reader(Meshes(self._members.parameters), None, self._entries)
        names = list(reader.load())
        if sorted(names) != sorted(self._entries):
            raise _lib.Error(f"state has the entries {list(self._entries)}, but the snapshot has {names}")
        saved, side = {name: reader.load() for name in names}, reader.load()
        self._make_way(side)
        for name in names:
            self._load_entry(name, *saved[name])
        self._attributes.load(side["attributes"], resized=_is_resized(side))
        self._side.load(side, generators=True)

    def _load_checkpoint(self, *, borrowed: bool) -> None:
        """Unlike a snapshot that this job has made, it may be anything."""
        trust = Trust(map(self._state_of, self._entries))
        reader = Reader(Meshes(self._members.parameters), trust, self._entries)
        with _fitting.refusing():
            kinds = reader.load()
            _fitting.check_entries(kinds, self._entries)
            if reader.has_other_holders:
                raise ValueError("its state is shared among other sets of ranks than now")
            saved = {name: reader.load() for name in kinds}
            side = reader.load()
            if len(side["training"]) == len(self._members.modules):  # Else it is refused below.
                self._make_way(side)
        # Modules go first, as their tensors have the names that tell most.
        for name in sorted(saved, key=lambda name: not isinstance(self._entries[name], torch.nn.Module)):
            with (
                _fitting.refusing(f"state[{name!r}]: "),
                _fitting.checking(self._entries[name], saved[name][0]),
            ):
                self._load_entry(name, *saved[name])
        with _fitting.refusing():
            self._side.check(side)
            self._attributes.load(side.get("attributes", {}), resized=_is_resized(side))
            # Ranks that borrow from the same one must not come to draw the same numbers.
            self._side.load(side, generators=not borrowed)

    def _make_way(self, side: dict[str, Any]) -> None:
        """What comes before the entries. A checkpoint need not have any of it."""
        self._assigned.set_buffers(side.get("buffers", {}))
        self._attributes.undo(side.get("attributes", {}))
        if "unlisted" in side:
            self._unlisted.load(side["unlisted"], resized=_is_resized(side))

    def _load_entry(self, name: str, saved: Any, groups: list[list[int]] | None) -> None:
        if groups is None:
            self._entries[name].load_state_dict(saved)
        else:
            members = [[self._members.parameters[number] for number in group] for group in groups]
            _optimizers.load(self._optimizers[name], saved, members)
