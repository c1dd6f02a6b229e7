"""An inner backend's communicator for one group and one epoch: built on a fresh store, aborted on a fault."""

import atexit
import collections
import concurrent.futures
import contextlib
import os
import re
import threading
import time
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import keel
from keel import _job, _lib, _variables
from keel._agent_store import AgentStore
from keel.torch import _progress
from keel.torch._abortable_gloo import AbortableGloo

MESSAGES = "send", "recv"

# Most operations fail because a rank or a node has, which the agent knows by then.
_SECONDS_TO_EXPLAIN = 10

# PyTorch raises NCCL's errors as plain RuntimeErrors, before the communicator's state shows them.
_NCCL_FAILURE = re.compile(r"NCCL .*(failed|Error|timed out)")

# PyTorch reads these when it makes a communicator. Left alone, its watchdog would end a survivor.
_NCCL_VARIABLES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


def epoch(seen: int = 0, wait_ms: int = 0) -> int:
    return int(_lib.library().keel_binding_epoch(_job.current().handle, seen, wait_ms))


def is_in_step() -> bool:
    return bool(_lib.library().keel_binding_is_in_step(_job.current().handle))


def _raise_any_fault() -> None:
    _lib.call("keel_binding_check_as_collective", _job.current().handle)


class _EpochStore(AgentStore):
    """Gives up its waits once the epoch is over."""

    def __init__(self, born_in: int) -> None:
        super().__init__()
        self._epoch = born_in

    def check(self, keys: list[str]) -> bool:
        if epoch() != self._epoch:
            raise dist.DistStoreError("a fault has ended the wait for the store")
        return super().check(keys)


_stores: dict[int, _EpochStore] = {}  # C++ holds on to a store, but not to its Python object.
_built: collections.Counter[tuple[int, str]] = collections.Counter()


def _fresh_store(born_in: int, ranks: list[int]) -> tuple[str, c10d.Store]:
    """Building waits for all members, so they count their communicators alike."""
    members = f"{ranks[0]}-{hash(tuple(ranks)):x}"
    _built[born_in, members] += 1
    name = f"keel-inner/{born_in}/{members}/{_built[born_in, members]}"
    store = _stores.setdefault(born_in, _EpochStore(born_in)) if _job.has_agent() else c10d.HashStore()
    return name, c10d.PrefixStore(name, store)


def _nccl_options(given: object) -> object:
    """NCCL promises that a communicator can be aborted only if that is non-blocking."""
    if given is not None or "TORCH_NCCL_USE_COMM_NONBLOCKING" in os.environ:
        return given
    options = c10d.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    return options


def find_library(name: str) -> Any:
    dist.Backend._ensure_backend_registered(name)
    if name.upper() not in dist.Backend._plugins:
        known = ", ".join(known for known in dist.Backend.backend_list if known not in ("undefined", "keel"))
        raise _lib.Error(f"--inner-backend names {name!r}, but PyTorch knows only {known}")
    return dist.Backend._plugins[name.upper()]


class Connection:
    def __init__(
        self, library: str, ranks: list[int], device: torch.device, timeout: timedelta, options: object
    ) -> None:
        """Returns once all members have made theirs, or raises at a fault."""
        self.library, self.device, self.epoch = library, device, epoch()
        self._is_gloo = library == "gloo"
        self.pending: dict[Any, None] = {}
        """Its operations that may still touch a tensor. Each has a `settle`, which takes it out."""
        self.backend: Any = None
        self._patience = _progress.patience(timeout)
        self._aborting: threading.Thread | None = None
        self.is_dropped = False
        """The script has destroyed its group or is ending, so no fault is behind what fails now."""
        _raise_any_fault()
        close_stale()
        plugin, is_nccl = find_library(library), library.startswith("nccl")
        group: Any = c10d._DistributedBackendOptions()
        group.group_id, group.store = _fresh_store(self.epoch, ranks)
        group.group_rank, group.group_size = ranks.index(_job.current().rank), len(ranks)
        # Keel's verdict on a stuck rank is to come before the library's own.
        group.global_ranks_in_group, group.timeout = ranks, 2 * timeout
        with _variables.set_to(_NCCL_VARIABLES if is_nccl else {}):
            self.backend = self._await_building(plugin, group, _nccl_options(options) if is_nccl else options)
        _watch(self)

    def _await_building(self, plugin: Any, group: Any, options: object) -> Any:
        """Nothing ends a library's wait for a member that has died, so a thread waits, and is left behind."""
        built: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def build() -> None:
            try:
                built.set_result(self._build(plugin, group, options))
            except Exception as error:
                built.set_exception(error)

        threading.Thread(target=build, name="keel-connect", daemon=True).start()
        while not concurrent.futures.wait([built], _lib.WAIT_SLICE_MS / 1000).done:
            if self.is_stale():
                built.add_done_callback(lambda late: late.exception() or late.result().abort())
                _raise_any_fault()
        if error := built.exception():
            self.fail(error)
        return built.result()

    def _build(self, plugin: Any, group: Any, options: object) -> Any:
        on_device = self.device.type != "cpu"
        # NCCL's backend asks its process group for the device.
        group.process_group = owner = dist.ProcessGroup(group.store, group.group_rank, group.group_size)
        if on_device:
            torch.get_device_module(self.device).set_device(self.device)
            owner.bound_device_id = self.device
        plain = group.store, group.group_rank, group.group_size, group.timeout
        backend = plugin.creator_fn(group, options) if plugin.extended_api else plugin.creator_fn(*plain)
        if on_device and isinstance(backend, c10d.Backend):
            backend.eager_connect_single_device(self.device)
        return AbortableGloo(backend, self.device) if self._is_gloo else backend

    def mark(self) -> _progress.Mark | None:
        """Call this just before an operation goes to the library, and `note` just after."""
        return _progress.mark(self.device) if self.device.type != "cpu" and is_in_step() else None

    def note(self, mark: _progress.Mark | None, launched: dist.Work | None) -> None:
        if mark:
            _calls.add(self.device, self._patience, mark, launched)

    def is_stale(self) -> bool:
        return epoch() != self.epoch

    def complaint(self) -> str | None:
        """An error that the library has met in the background. Its kernels' results are then undefined."""
        backend = self.backend
        if self._aborting:
            return "its communicator has been aborted"
        if isinstance(backend, c10d.Backend) and (error := backend.get_error()) != c10d.ErrorType.SUCCESS:
            return f"its communicator is in the state {error.name}"
        return None

    def fail(self, cause: object) -> NoReturn:
        """Raise the fault behind a failure of the library. If there is none, the failure is one."""
        deadline = time.monotonic() + (_SECONDS_TO_EXPLAIN if _job.has_agent() else 0)
        while not self.is_dropped and time.monotonic() < deadline:
            if epoch(self.epoch, _lib.WAIT_SLICE_MS) != self.epoch:
                break
        _raise_any_fault()
        text = f"{self.library} has failed: {cause}"
        if not self.is_dropped and not self.is_stale() and _job.has_agent() and is_in_step():
            keel.report_error("link", text[:800])
        raise _lib.Error(text)

    def call(self, name: str, *arguments: object) -> Any:
        """An error that only refuses the arguments is the script's, and is raised as it is."""
        try:
            return getattr(self.backend, name)(*arguments)
        except RuntimeError as error:
            is_failure = isinstance(error, dist.DistError) or _NCCL_FAILURE.match(str(error))
            if is_failure or self.is_stale() or self.complaint():
                self.fail(error)
            raise

    def give_up_if_broken(self) -> None:
        if not self._aborting and (complaint := self.complaint()):
            with contextlib.suppress(_lib.Error):
                self.fail(complaint)
            self.abort()

    def abort(self) -> None:
        """End the library's waits. Does not wait itself, as one communicator's abort may need another's."""
        with _lock:
            if self.backend and not self._aborting:
                self._aborting = threading.Thread(target=self.backend.abort, name="keel-abort", daemon=True)
                self._aborting.start()

    def settle(self, *, messages: bool = True) -> None:
        for work in list(self.pending):
            if messages or not work.is_message:
                work.settle()
        # Each wait has made the current stream wait. Others may be held by messages.
        if self.device.type != "cpu":
            devices = torch.get_device_module(self.device)
            devices.synchronize(self.device) if messages else devices.current_stream(
                self.device
            ).synchronize()

    def close(self, *, orderly: bool) -> None:
        """`orderly`: its collectives have ended, and no fault has come."""
        if orderly and self.backend and not self.complaint() and (self._is_gloo or not self.pending):
            self.pending.clear()
            self.backend.shutdown()
        else:
            self.abort()
            self.settle()
        if self._aborting:
            self._aborting.join()
        with _lock:
            _open.pop(self, None)
            self.backend = None


_lock = threading.RLock()
_open: dict[Connection, None] = {}
_watcher: threading.Thread | None = None
_calls = _progress.Progress()


def close_stale() -> None:
    """Aborting Gloo hits all of its sockets, so no new communicator is built beside an old one."""
    stale = [connection for connection in list(_open) if connection.is_stale()]
    for connection in stale:
        connection.abort()
    for connection in stale:
        connection.close(orderly=False)


def settle_all() -> None:
    """Wait for the libraries. If one has failed, so has the step, and no snapshot takes in its results."""
    global _calls
    for connection in list(_open):
        connection.settle()
        if not connection.is_stale() and (complaint := connection.complaint()):
            try:
                connection.fail(complaint)
            except _lib.Error:
                if not connection.is_stale():
                    raise
    close_stale()
    _calls = _progress.Progress()


def _keep_watch() -> None:
    """The script's thread may be waiting for a kernel that waits for a dead rank."""
    seen = 0
    while True:
        seen = epoch(seen, _lib.WAIT_SLICE_MS)
        for connection in list(_open):
            if seen != connection.epoch and (seen == 0 or connection.is_stale()):
                connection.abort()
            else:
                connection.give_up_if_broken()
        _calls.look()


def _abort_all() -> None:
    """A library's destructor waits for its operations, and the other ranks for this process to end."""
    if _watcher and _watcher.is_alive():  # It is not in a forked child.
        for connection in list(_open):
            connection.is_dropped = True
            connection.pending.clear()  # Their announcements may never be answered.
            connection.abort()
        for connection in list(_open):
            connection.close(orderly=False)


def _watch(connection: Connection) -> None:
    global _watcher
    with _lock:
        _open[connection] = None
        if _watcher is None:
            _watcher = threading.Thread(target=_keep_watch, name="keel-inner", daemon=True)
            _watcher.start()
            atexit.register(_abort_all)
