"""Device tensors. Keel announces each operation to the other ranks, and an inner backend carries it out."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from keel import _job, _lib
from keel.torch import _connection
from keel.torch._carrier import Announcer, Carrier
from keel.torch._connection import MESSAGES, Connection
from keel.torch._inner_work import InnerWork
from keel.torch._tensors import tensors_in
from keel.torch._work import Work

# The record keeps results of up to this many bytes even past its limit: KEEL_SMALL_RESULT.
_SMALL_RESULT = 16 * 1024
# A script that never comes to a loop must not send its small collectives through the host for ever.
_MOST_RECORDED = 4096
# An asynchronous call waits this long for the other ranks' calls. They may be waiting for this rank's next.
_PATIENCE_MS = 100

# The device of each type on which every rank is known to communicate.
_common_devices: dict[str, torch.device] = {"cpu": torch.device("cpu")}


def libraries() -> dict[str, str]:
    """The inner backend of each type of device. Asks nothing of a driver, which would not survive a fork."""
    setting = "".join(os.environ.get("KEEL_INNER_BACKEND", "").lower().split()).strip("\"',")
    chosen = {}
    if accelerator := torch.accelerator.current_accelerator():
        usual = dist.Backend.default_device_backend_map.get(accelerator.type, "keel")
        chosen[accelerator.type] = setting if setting and ":" not in setting else usual
    for item in setting.split(",") if ":" in setting else ():
        device, _, name = item.partition(":")
        if device != "cpu" and device not in chosen:
            raise _lib.Error(f"--inner-backend names the device {device!r}, which this PyTorch lacks")
        chosen[device] = name
    return {device: name for device, name in chosen.items() if name != "keel"}


def bind(device: torch.device) -> None:
    _common_devices.setdefault(device.type, device)


def _common_size(name: str, arguments: tuple[Any, ...]) -> int:
    """The bytes of that argument which is the same size on all members. An all-to-all has none."""
    if name in ("alltoall", "all_to_all_single"):
        return 0
    is_input = name.startswith(("gather", "reduce_scatter"))
    return sum(tensor.nbytes for tensor in tensors_in(arguments[is_input]))


def _is_before_loop() -> bool:
    return bool(_lib.library().keel_binding_is_before_loop(_job.current().handle))


class Inner:
    """One group's operations on one type of device. Every member must make the same choices here."""

    def __init__(self, kind: str, library: str, host: Carrier, timeout: timedelta, options: object) -> None:
        self._kind, self._library, self._host, self._options = kind, library, host, options
        self.timeout = timeout
        self._announcer = Announcer(host.ranks, kind)
        self._made_before_loop = _is_before_loop()
        self._room, self._recorded = -1, 0
        self._connection: Connection | None = None
        self._carries_messages_in = 0
        self._batch: list[InnerWork] | None = None

    def run(self, name: str, arguments: tuple[Any, ...], tensor: torch.Tensor) -> dist.Work | None:
        if name in MESSAGES:
            direct = self._carries_messages_in == _connection.epoch() and _connection.is_in_step()
            announced = self._announce_message(name, *arguments) if direct else []
        elif tensor.layout is not torch.strided:
            direct = False
        else:
            announced = self._announce(name, arguments)
            direct = not (_is_before_loop() and self._is_for_record(name, arguments, tensor.device))
        if not direct:
            return getattr(self._host, name)(*arguments)  # type: ignore[no-any-return]
        work = InnerWork(self._connect(tensor.device), name, arguments, announced)
        work.launch() if self._batch is None else self._batch.append(work)
        return work

    def _announce(self, name: str, arguments: tuple[Any, ...]) -> list[Work]:
        """Waiting here keeps a disagreement from the library, and shows on the board who is late."""
        announcement = getattr(self._announcer, name)(*arguments)
        if announcement is None:
            return []
        if not arguments[-1].asyncOp or announcement.poll(_PATIENCE_MS):
            announcement.wait()
            return []
        announcement.get_future()  # A thread goes on waiting.
        return [announcement]

    def _announce_message(self, name: str, tensors: list[torch.Tensor], peer: int, tag: int) -> list[Work]:
        """The receiver answers, so that a sender too waits where the board shows it."""
        announcer, nothing = self._announcer, [torch.empty(0, device="cpu")]
        if name == "send":
            works = announcer.send(tensors, peer, tag), announcer.recv(nothing, peer, ~tag)
        else:
            works = announcer.send(nothing, peer, ~tag), announcer.recv(tensors, peer, tag)
        return [work for work in works if work]

    def _is_for_record(self, name: str, arguments: tuple[Any, ...], device: torch.device) -> bool:
        """Before the loop Keel carries what its record can hold, and so can answer a replacement."""
        if len(self._host.ranks) == _job.current().size:
            bind(device)
        if self._room < 0:
            self._room = _lib.setting("record-limit")
        size = _common_size(name, arguments)
        if _job.has_agent() and self._recorded < _MOST_RECORDED and size <= max(self._room, _SMALL_RESULT):
            self._room, self._recorded = max(self._room - size, 0), self._recorded + 1
            return True
        _lib.library().keel_binding_set_foreign(_job.current().handle)
        return False

    def _connect(self, device: torch.device) -> Connection:
        if self._connection is None or self._connection.is_stale():
            timeout = min(self.timeout, timedelta(days=365))
            self._connection = Connection(self._library, self._host.ranks, device, timeout, self._options)
        return self._connection

    def begin_epoch(self) -> None:
        """Two ranks cannot build a communicator for all, so messages need one from the start."""
        if self._made_before_loop and self._kind in _common_devices:
            self._announce("barrier", (dist.BarrierOptions(),))
            self._carries_messages_in = self._connect(_common_devices[self._kind]).epoch

    def begin_batch(self) -> None:
        """Nothing is launched until its end, so a fault cannot leave the library in the middle of a group."""
        self._batch = []

    def end_batch(self, *, launch: bool) -> None:
        works, self._batch = self._batch or [], None
        if not works or not launch or not (connection := self._connection):
            return
        if grouped := getattr(connection.backend, "supports_coalescing", False):
            connection.call("_start_coalescing")
        try:
            for work in works:
                work.launch(grouped=grouped)
        finally:
            whole = connection.call("_end_coalescing") if grouped else None
        for work in works if grouped else ():
            work.follow(whole)

    def settle_collectives(self) -> None:
        """What a barrier promises."""
        if self._connection and self._connection.backend:
            self._connection.settle(messages=False)

    def close(self, *, orderly: bool) -> None:
        if orderly:
            self._announcer.settle_collectives()
            self.settle_collectives()
        self._announcer.close()
        if self._connection:
            self._connection.is_dropped = True
            self._connection.close(orderly=orderly and not self._connection.is_stale())
        self._connection, self._carries_messages_in = None, 0
