"""Python objects as the library's regions: a pickle without the tensors' bytes, then each tensor."""

import array
import ctypes
import functools
import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from keel import _job, _lib
from keel.torch import _catalogue, _devices, _dtensors
from keel.torch._catalogue import Catalogue, Form, Listing
from keel.torch._trust import Trust

_NO_SCOPE = 2**32 - 1


def _tensor(
    region: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    place: _devices.Place | None = None,
) -> None:
    """Stands for a tensor in the pickle. The reader puts its own function in its place."""


def _dtensor(part: torch.Tensor, layout: _dtensors.Layout) -> None:
    """The same for a DTensor."""


def _listed(name: str, path: str) -> None:
    """The same for an optimizer or module that another entry saves. A copy would train nothing."""


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their span of memory, in whatever order."""
    return tensor.is_contiguous() or tensor.permute(*tensor.dim_order()).is_contiguous()


def scope_of(ranks: Iterable[int]) -> int:
    """The library's number for regions that these ranks hold alike."""
    holders, scope = array.array("i", ranks), ctypes.c_uint32()
    _lib.call("keel_binding_scope", _job.current().handle, *holders.buffer_info(), ctypes.byref(scope))
    return scope.value


def _address_of(data: bytes) -> int:
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Writer(pickle.Pickler):
    """Describes the state at the end of a step. It keeps alive what the library is about to copy."""

    def __init__(
        self, shared: dict[int, tuple[str, int]], mirror: _devices.Mirror, listed: dict[int, tuple[str, str]]
    ) -> None:
        """`shared` has, by address, the name and scope of each tensor that other ranks hold too.

        `listed` has, by id, the entry of each optimizer and module, and its path in that.
        """
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._shared, self._mirror, self._listed = shared, mirror, listed
        mirror.begin()
        self._names = ["pickle"]
        self._regions = array.array("Q", (0, 0, _lib.OWN))
        self._kept: list[object] = []
        self._seen: dict[tuple[object, ...], Form] = {}
        self._forms: dict[int, Listing] = {}
        self._named: list[tuple[str, Listing]] = []
        self._entry, self._scope, self._count = "", _lib.OWN, 0
        self.sizes: dict[int, int] = {}
        """Of the tensors that have been added, by address."""

    def add(self, name: str, value: object, *, scope: int = _lib.OWN, exported: object = None) -> None:
        """`exported` is the part of `value` whose tensors go into the catalogue."""
        self._entry, self._scope, self._count = name, scope, 0
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"cannot protect state[{name!r}]: {error}") from error
        self._named += _catalogue.name_tensors(exported, name, self._forms)

    def add_region(self, name: str, tensor: torch.Tensor, scope: int) -> Form:
        if not _is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if self._mirror.takes(tensor):
            tensor = self._mirror.add(tensor)
        self._kept.append(tensor)
        self._names.append(name)
        self._regions.extend((tensor.data_ptr(), tensor.nbytes, scope))
        return len(self._names) - 1, tensor.dtype, tuple(tensor.shape), tensor.stride()

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            place = self._listed.get(id(value))
            return (_listed, place) if place and place[0] != self._entry else NotImplemented
        part = _dtensors.local(value)
        if part.is_meta or type(part) not in (torch.Tensor, torch.nn.Parameter):
            raise TypeError(
                f"Keel protects plain tensors with data, and this is a {type(part).__name__} on {part.device}"
            )
        if part.layout != torch.strided or part.is_quantized:
            return NotImplemented
        form = self._add_tensor(part)
        self._kept.append(value)
        if part is value or not _dtensors.is_dtensor(value):
            self._forms[id(value)] = form, None
            return _tensor, (*form, _devices.place_of(part.device)) if self._mirror.takes(part) else form
        layout, block = _dtensors.describe(value)
        self._forms[id(value)] = form, block
        return _dtensor, (part, layout)

    def _add_tensor(self, tensor: torch.Tensor) -> Form:
        address = tensor.data_ptr()
        # Tied weights are saved once.
        view = address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        if view not in self._seen or not address:
            name, scope = (self._shared.get(address) if address else None) or (None, _lib.OWN)
            name = name or f"{self._entry}, tensor {self._count}"
            # What the script has declared goes before what Keel has inferred.
            self._seen[view] = self.add_region(
                name, tensor, scope if self._scope == _lib.OWN else self._scope
            )
            self.sizes[address] = tensor.nbytes
            self._count += 1
        return self._seen[view]

    def register(self, last: Catalogue | None) -> Catalogue:
        """Pass the catalogue that this returned the last time: it seldom changes."""
        data, catalogue = self._stream.getvalue(), _catalogue.of(self._named, last)
        self._kept += data, catalogue
        self._mirror.fill()
        self._regions[0:2] = array.array("Q", (_address_of(data), len(data)))
        self._regions.extend((_address_of(catalogue.text), len(catalogue.text), _lib.OWN))
        self._names.append(_catalogue.REGION)
        names = b"\0".join(map(_catalogue.plain, self._names))
        table = self._regions.buffer_info()[0]
        _lib.call("keel_binding_set_regions", _job.current().handle, len(self._names), names, table)
        return catalogue


class Reader(pickle.Unpickler):
    """Gives back, one `load` at a time, the values that a Writer was given."""

    def __init__(self, meshes: _dtensors.Meshes, trust: Trust | None, entries: Mapping[str, Any]) -> None:
        library, handle = _lib.library(), _job.current().handle
        regions = range(library.keel_binding_saved_count(handle))
        sizes = (library.keel_binding_saved_size(handle, region) for region in regions)
        self._regions = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
        places = array.array("Q", (region.data_ptr() for region in self._regions))
        _lib.call("keel_binding_read", handle, places.buffer_info()[0])
        super().__init__(io.BytesIO(ctypes.string_at(places[0], self._regions[0].nbytes)))
        self._taken: set[int] = set()
        self._meshes, self._trust, self._entries = meshes, trust, entries
        self.has_other_holders = any(
            library.keel_binding_saved_scope(handle, r) == _NO_SCOPE for r in regions
        )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return functools.partial(_take_tensor, self._regions, self._taken)
        if (module, name) == (__name__, _dtensor.__name__):
            return self._meshes.rebuild
        if (module, name) == (__name__, _listed.__name__):
            return functools.partial(_take_listed, self._entries)
        return (
            self._trust.find(module, name, super().find_class)
            if self._trust
            else super().find_class(module, name)
        )


def _take_listed(entries: Mapping[str, Any], name: str, path: str) -> object:
    return entries[name].get_submodule(path) if path else entries[name]


def _take_tensor(
    regions: list[torch.Tensor],
    taken: set[int],
    region: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    place: _devices.Place | None = None,
) -> torch.Tensor:
    """A region that the state refers to twice gives two tensors that share nothing."""
    data = regions[region].clone() if region in taken else regions[region]
    taken.add(region)
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), 0, shape, strides)
    return _devices.put(tensor, place) if place else tensor
