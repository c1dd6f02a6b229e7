"""MindCluster's handshake, as a client of the agents' protocol for managers (docs/reference/formats.md).

The job's events and the manager's calls go through one queue, so a callback may call back at once.
"""

import contextlib
import enum
import functools
import inspect
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from keel.tft import _desk

REPORTS = ("report_fault_ranks", "report_stop_complete", "report_strategies", "report_result")
STRATEGIES = ("exit", "dump", "retry", "recover", "downgrade", "upgrade", "migration", "continue")
FAULT_KINDS = ("memory", "killed", "link")  # by MindIO's fault type
_PROCESS = 1
_ORDERS = {"migration": "migrate", "continue": "resume"}
_NAMES = {keels: name for name, keels in _ORDERS.items()} | {"replace": "recover", "restart": "recover"}
_SUCCESS, _ISOLATED, _RECOVER_LEFT, _DUMP_LEFT, _EXIT_LEFT = 0, 201, 405, 406, 499

Event = dict[str, Any]
callbacks: dict[str, Callable[..., object]] = {}


class _Stage(enum.Enum):
    """What has been said last."""

    NOTHING = enum.auto()
    FAULTS = enum.auto()
    STOPPED = enum.auto()
    MORE_FAULTS = enum.auto()  # by the manager, so another offer is due
    STRATEGIES = enum.auto()
    CHOICE = enum.auto()
    PAUSE = enum.auto()


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


class Handshake:
    """Only the controller's worker thread touches it."""

    def __init__(self, job: str, later: Callable[[Callable[[], None]], None]) -> None:
        self.job = job
        self._later = later
        self._stage = _Stage.NOTHING
        self._faults: dict[int, int] = {}
        self._codes: dict[int, str] = {}
        self._offer: list[str] = []
        self._strategy = ""
        self._movers: list[int] = []
        self._stop_is_asked = False
        self._deadline: threading.Timer | None = None

    def _ask(self, request: str, **fields: object) -> dict[str, Any]:
        return _desk.ask(self.job, request, **fields)

    def _report(self, name: str, *arguments: object) -> None:
        if function := callbacks.get(name):
            function(*arguments)

    def _report_faults(self) -> None:
        """Older managers take no error codes."""
        both = dict(self._faults), {rank: self._codes.get(rank, "") for rank in self._faults}
        self._report(REPORTS[0], *both[: 1 + _takes(callbacks.get(REPORTS[0], print), 2)])

    def _report_stop(self) -> None:
        self._stage, self._stop_is_asked = _Stage.STOPPED, False
        self._report(REPORTS[1], _SUCCESS, "the training has stopped", dict(self._faults))

    def _report_strategies(self) -> None:
        self._stage = _Stage.STRATEGIES
        self._report_faults()
        self._report(REPORTS[2], dict(self._faults), list(self._offer))

    def _report_result(self, code: int, message: str) -> None:
        self._report(REPORTS[3], code, message, dict(self._faults), self._strategy)

    def _succeed(self, message: str) -> None:
        try:
            self._report_result(_SUCCESS, message)
        finally:
            self._stage, self._faults, self._codes, self._offer = _Stage.NOTHING, {}, {}, []

    # ---- From the job ----

    def _on_offer(self, event: Event) -> None:
        self._offer = [name for name in STRATEGIES if name in event["strategies"]]
        for fault in event["faults"]:
            kind = FAULT_KINDS.index(fault["kind"]) if fault["kind"] in FAULT_KINDS else _PROCESS
            self._faults |= {rank: kind for rank in fault["ranks"] if self._faults.get(rank) != _PROCESS}
        if self._stage == _Stage.CHOICE and self._strategy == "retry" and "retry" not in self._offer:
            self._report_result(_RECOVER_LEFT, "the retry has failed")
        if self._stage == _Stage.MORE_FAULTS:
            self._report_strategies()
        elif self._stage not in (_Stage.FAULTS, _Stage.STOPPED):
            self._stage = _Stage.FAULTS
            self._report_faults()
            if self._stop_is_asked:
                self._report_stop()

    def on_event(self, event: Event) -> None:
        name, strategy = event["event"], str(event.get("strategy"))
        if name == "offer":
            self._on_offer(event)
        elif name == "fault":
            self._codes |= dict.fromkeys(event["ranks"], event.get("code", ""))
            if event.get("ends_recovery") and self._strategy != "dump":
                self._report_result(_DUMP_LEFT, event["message"])
                self._strategy = "dump"
        elif name == "ordered":
            self._strategy = _NAMES.get(strategy, strategy)
            if self._strategy == "continue":
                self._succeed("the training goes on")
        elif name == "paused" and self._stage == _Stage.PAUSE:
            self._offer = ["exit", "dump", "continue"]
            self._report_stop()
        elif name == "isolated":
            self._faults = dict.fromkeys(event["ranks"], _PROCESS) | self._faults
            self._report_result(_ISOLATED, "these ranks are left out")
        elif name == "recovered":
            self._strategy = _NAMES.get(strategy, strategy)
            self._succeed(f"the training has passed step {event['step']}")
        elif name == "checkpoint":
            self._strategy = "dump"
            self._succeed(f"step {event['step']} is saved")
        elif name == "unsaved":
            self._report_result(_EXIT_LEFT, event["message"])

    # ---- From the manager ----

    def _add_faults(self, ranks: dict[int, int]) -> bool:
        new = {
            r: kind
            for r, kind in ranks.items()
            if r not in self._faults or kind == _PROCESS != self._faults[r]
        }
        for kind, name in enumerate(FAULT_KINDS):
            if chosen := [rank for rank in new if new[rank] == kind]:
                self._ask("fault", ranks=chosen, kind=name)
        self._faults |= new
        return bool(new)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def stop_train(self, ranks: dict[int, int], pauses: bool, timeout: float | None) -> None:
        if self._stage == _Stage.NOTHING and (pauses or not ranks):
            self._stage = _Stage.PAUSE
            if timeout:
                self._deadline = threading.Timer(timeout, self._later, [self.dump])
                self._deadline.daemon = True
                self._deadline.start()
            self._ask("order", strategy="pause")
        elif self._stage == _Stage.FAULTS:
            self._add_faults(ranks)
            self._report_stop()
        elif self._add_faults(ranks):
            self._stop_is_asked = True

    def on_global_rank(self, ranks: dict[int, int]) -> None:
        self._cancel_deadline()
        if self._stage not in (_Stage.FAULTS, _Stage.STOPPED):
            return
        self._stage = _Stage.MORE_FAULTS
        if not self._add_faults(ranks):
            self._report_strategies()

    def change_strategy(self, strategy: str, params: str) -> None:
        self._cancel_deadline()
        fields: dict[str, object] = {}
        if self._stage == _Stage.STRATEGIES and strategy not in self._offer:
            print(
                f"keel: the manager's choice of {strategy} is not on offer, so the job saves", file=sys.stderr
            )
            strategy = "dump"
        if strategy in ("downgrade", "upgrade"):
            self._ask("params", text=params)
        if strategy == "migration" and self._movers:
            ranks = self._ask("status")["ranks"]
            fields["node"] = next(rank["node"] for rank in ranks if rank["rank"] in self._movers)
        self._ask("order", strategy=_ORDERS.get(strategy, strategy), **fields)
        self._stage, self._strategy = _Stage.CHOICE, strategy

    def prepare_switch(self, ranks: list[int]) -> None:
        self._movers = ranks

    def dump(self) -> None:
        self._ask("order", strategy="dump")


class Controller:
    """Waits for a rank on this machine to name its job, and then follows that job."""

    def __init__(self, port: int) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(f"\0{_desk.controller_name(port)}")
        except OSError:
            self._listener.close()
            raise
        self._listener.listen(socket.SOMAXCONN)
        self._lines: list[socket.socket] = []
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.handshake: Handshake | None = None
        self.heard_the_end = threading.Event()
        self._worker = threading.Thread(target=self._work, name="keel-tft-controller", daemon=True)
        self._worker.start()
        threading.Thread(target=self._accept, name="keel-tft-listener", daemon=True).start()

    def later(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except _desk.Refused as refusal:
                print(f"keel: the job has refused its manager: {refusal}", file=sys.stderr)
            except Exception:
                traceback.print_exc()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line = self._listener.accept()[0]
                self._lines.append(line)
                with contextlib.suppress(OSError, _desk.Refused):
                    if _desk.is_own(line):
                        self._attach(line.recv(100).decode(errors="replace").strip())
                        line.sendall(b"\n")
                        continue
                self._lines.pop().close()

    def attach_if_complete(self) -> None:
        """Only a manager with all four callbacks is asked to choose."""
        if self.handshake and callbacks.keys() >= set(REPORTS):
            _desk.ask(self.handshake.job, "attach")

    def _attach(self, job: str) -> None:
        if self.handshake and self.handshake.job == job:
            return
        if not (names := _desk.names_of(job)):
            raise _desk.Refused
        handshake = self.handshake = Handshake(job, self.later)
        self.attach_if_complete()
        threading.Thread(
            target=self._follow, args=(handshake, names[0]), name="keel-tft-events", daemon=True
        ).start()

    def _follow(self, handshake: Handshake, desk: str) -> None:
        """Of what has happened before, only an offer that is still open matters."""
        after = 0
        while self.handshake is handshake and (answer := _desk.ask_one(desk, "events", after=after)):
            events = answer["events"]
            if not after:
                over = [at for at, event in enumerate(events) if event["event"] in ("ordered", "recovered")]
                events = events[max(over, default=-1) + 1 :]
            for event in events:
                self.later(functools.partial(handshake.on_event, event))
            after = answer["next"]
            if any(event["event"] in ("checkpoint", "unsaved") for event in events):
                self.later(self.heard_the_end.set)
        if self.handshake is handshake:
            self.handshake = None

    def close(self) -> None:
        self.handshake = None
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for line in self._listener, *self._lines:
            line.close()
        self._tasks.put(None)
        if threading.current_thread() is not self._worker:
            self._worker.join(2)
