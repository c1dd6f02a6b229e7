"""PyTorch's rendezvous store, held by the agent: one in rank 0 would die with it, and refuse replacements."""

import collections
import ctypes
import enum
import functools
import importlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from keel import _job, _lib

Rendezvous = Iterator[tuple[c10d.Store, int, int]]


class _Op(enum.IntEnum):
    SET, GET, ADD, APPEND, SWAP, DELETE, COUNT = range(7)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _ask(op: _Op, key: str, operand: bytes = b"", number: int = 0) -> tuple[int, bytes]:
    if "\0" in key:
        raise dist.DistStoreError(f"a store key cannot hold a NUL character, as {key!r} does")
    result, value, size = ctypes.c_int64(number), ctypes.c_void_p(), ctypes.c_size_t()
    outputs = map(ctypes.byref, (result, value, size))
    _lib.call("keel_binding_store", _job.current().handle, op, key.encode(), operand, len(operand), *outputs)
    data = ctypes.string_at(value, size.value)
    _lib.library().keel_binding_free(value)
    return result.value, data


class AgentStore(c10d.Store):
    def set(self, key: str, value: str | bytes) -> None:
        _ask(_Op.SET, key, _bytes(value))

    def get(self, key: str) -> bytes:
        while not (found := _ask(_Op.GET, key))[0]:
            self.wait([key])
        return found[1]

    def add(self, key: str, value: int) -> int:
        return _ask(_Op.ADD, key, number=value)[0]

    def append(self, key: str, value: str | bytes) -> None:
        _ask(_Op.APPEND, key, _bytes(value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        expected = _bytes(expected_value)
        exists, value = _ask(_Op.SWAP, key, expected + _bytes(desired_value), len(expected))
        return value if exists else expected

    def check(self, keys: list[str]) -> bool:
        return all(_ask(_Op.GET, key)[0] for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        timeout = self.timeout if timeout is None else timeout  # type: ignore[attr-defined]
        deadline, seen = time.monotonic() + timeout.total_seconds(), ctypes.c_uint32()
        while not self.check(keys):
            if timeout and time.monotonic() >= deadline:
                raise dist.DistStoreError(f"the store did not get the keys {keys} within {timeout}")
            _lib.call(
                "keel_binding_store_await", _job.current().handle, ctypes.byref(seen), _lib.WAIT_SLICE_MS
            )

    def delete_key(self, key: str) -> bool:
        return bool(_ask(_Op.DELETE, key)[0])

    def num_keys(self) -> int:
        return _ask(_Op.COUNT, "")[0]

    def clone(self) -> "AgentStore":
        return self

    # C++ looks for these under its own names.
    deleteKey = delete_key
    getNumKeys = num_keys


# C++ holds on to the store, but not to the Python object that implements it.
_agent_store = functools.cache(AgentStore)
_meetings: collections.Counter[str] = collections.Counter()


def _fresh_store(address: str) -> c10d.Store:
    """Each rendezvous expects an empty store: Gloo would connect to the addresses that the last one left."""
    _meetings[address] += 1
    return c10d.PrefixStore(f"{address}/{_meetings[address]}", _agent_store())


def _rendezvous(original: Callable[..., Rendezvous], url: str, **options: Any) -> Rendezvous:
    parts = urlparse(url)
    asked = {name: int(values[0]) for name, values in parse_qs(parts.query).items() if values[0].isdigit()}
    if _job.has_agent():
        job = _job.current()
        yield _fresh_store(parts.netloc), asked.get("rank", job.rank), asked.get("world_size", job.size)
    elif url.startswith("env:") and "RANK" not in os.environ and asked.get("world_size", 1) == 1:
        yield c10d.HashStore(), 0, 1
    else:
        yield from original(url, **options)


def register() -> None:
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in "env", "tcp":
        handlers[scheme] = functools.partial(_rendezvous, handlers[scheme])
