"""A rank's part: it joins the job, and a thread of its own follows the board and carries out recoveries."""

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
import traceback
from typing import NoReturn

from keel import _job, _lib, _variables
from keel.tft import _agent, _desk, _threads, _torch
from keel.tft._application import application, for_mindspore
from keel.tft._controller import Controller
from keel.tft._enums import ReportState
from keel.tft._gate import Gate
from keel.tft._incident import TIME_TO_HEAR, Failed, Incident, Rank
from keel.tft._replicas import Health
from keel.tft._rounds import Interrupted, Rounds

EXIT_STATUS = 2
_AUTO_LOG_MODE = 2  # KEEL_LOG_AUTO
_TIME_TO_EXIT = 2
_TIME_TO_CALL_AGAIN = 0.5
_LONGEST_SLEEP = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 1  # between looks at the store, which all ranks of a large job take
_HEALTH_AFTER = {
    ReportState.RS_UCE: Health.SPOILED,
    ReportState.RS_UCE_CORRUPTED: Health.CORRUPTED,
    ReportState.RS_RETRY: Health.CORRUPTED,
}


@dataclasses.dataclass(frozen=True)
class Options:
    rank: int
    world: int
    local_copy: bool
    uce: bool
    arf: bool
    zit: bool


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def exit_now() -> NoReturn:
    _flush()
    os._exit(EXIT_STATUS)


def _join(options: Options, address: str, port: int) -> _job.Job:
    """Ranks that no known launcher has started meet at the controller's address."""
    placement = {
        "RANK": options.rank,
        "WORLD_SIZE": options.world,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    added = (
        {} if _job.has_agent() else {name: str(v) for name, v in placement.items() if name not in os.environ}
    )
    if _lib.setting("log-mode") == _AUTO_LOG_MODE:
        added["KEEL_LOG_MODE"] = "PER_PROC"  # MindIO's default
    with _variables.set_to(added):
        return _job.current()


class Processor:
    def __init__(self, options: Options, address: str, port: int, manager: Controller | None) -> None:
        """`manager` is the controller in this process, if it has one that is asked to choose."""
        self.options, self._manager = options, manager
        self._job = job = _join(options, address, port)
        if (job.rank, job.size) != (options.rank, options.world):
            raise _lib.Error(
                f"tft_init_processor was given rank {options.rank} of {options.world}, "
                f"but this process is rank {job.rank} of {job.size}"
            )
        welcome = _agent.tell("join")
        is_new = bool(welcome.get("new"))
        self._job_id: str = welcome.get("job", "")
        self.is_alone = not self._job_id
        self.gate = Gate(0 if is_new else welcome.get("epoch", 1))
        self.own = Rank(
            self.gate,
            limit=_lib.setting("action-time-limit") / 1e9,
            replace_timeout=welcome.get("replace_ms", 0) / 1000,
            fresh=is_new,
            health=Health.EMPTY if is_new else Health.SOUND,
            locked=is_new,
            cleaned=is_new,
        )
        self.is_replacement, self.came_for = is_new, _agent.look().strategy.decode()
        self.has_pause_point = False
        self._told_step_in = self._signals = 0
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="keel-tft", daemon=True)
        if self.is_alone:
            return
        if is_new:
            _torch.use_agents_store()
        if manager:
            _agent.sign_roll("*")
        _agent.sign_roll("+")
        self._watcher.start()
        self._call_controller(port)

    # ---- The training thread ----

    def end_updating(self, step: int) -> None:
        gate = self.gate
        _lib.library().keel_binding_note_steps(self._job.handle, step)
        if self._told_step_in != gate.epoch:
            self._told_step_in = gate.epoch
            _agent.tell("step", epoch=gate.epoch, step=step - 1, arf=self.options.arf, zit=self.options.zit)
            _lib.library().keel_binding_catch_signals(self._job.handle)
        gate.set(step=step, updating=False)
        if not self.has_pause_point:
            gate.pause_point(step)

    def awaits_recovery(self, seconds: float) -> bool:
        """Gives the news of a fault so long to arrive."""
        deadline = time.monotonic() + seconds
        while not self.gate.is_interrupted() and not self.is_alone and time.monotonic() < deadline:
            _agent.await_change(_agent.look(), 0.01)
        return self.gate.is_interrupted()

    def is_bystander(self, error: BaseException) -> bool:
        """Whether the error is the echo of another fault."""
        return not self.own.fresh and self.awaits_recovery(TIME_TO_HEAR * _threads.blames_a_peer(error))

    def report(self, state: ReportState, code: str, detail: str) -> None:
        own, gate = self.own, self.gate
        text = f"{state.name}{f' ({code})' if code else ''}{f': {detail}' if detail else ''}"
        if self.is_alone:
            gate.set(ended=True)
        elif state == ReportState.RS_UNKNOWN or (state in _HEALTH_AFTER and not self.options.uce):
            _flush()
            _agent.tell("resign", message=f"rank {self._job.rank} reports {text}", code=code)
            gate.wait(lambda: gate.ended, own.limit)
        else:
            own.health = max(own.health, _HEALTH_AFTER.get(state, Health.SOUND))
            is_news = state in _HEALTH_AFTER or (
                state == ReportState.RS_HCCL_FAILED and not gate.is_interrupted()
            )
            gate.set(report=state, reopened=False)
            if is_news:
                kind = "memory" if state in _HEALTH_AFTER else "link"
                _agent.tell("trouble", kind=kind, message=f"rank {self._job.rank} reports {text}", code=code)

    def await_the_others(self) -> bool:
        """A fault in another's last step needs this rank's state. Returns False if there is one."""
        if self.is_alone:
            return True
        rounds = Rounds(self.gate.epoch, "end", lambda _: False)
        expected = set(range(self._job.size)) - set(self.own.isolated)
        deadline, pause = time.monotonic() + self.own.limit, _FIRST_PAUSE
        try:
            rounds.post("returned")
            while missing := expected - rounds.posts("returned").keys():
                is_futile = missing.isdisjoint(_agent.Roll().present) or time.monotonic() > deadline
                rounds.check()
                if is_futile:
                    break
                self.awaits_recovery(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Interrupted:
            return False
        return True

    def close(self) -> None:
        """A recovery in progress may need this rank, so it is seen through."""
        if self.is_alone or self._job.pid != os.getpid():
            return
        if (
            threading.current_thread() is not self.own.call
            and self.gate.is_interrupted()
            and not self.own.fresh
        ):
            self.gate.await_action()
        self._closing.set()
        with contextlib.suppress(_lib.Error):
            _agent.sign_roll("-")
            _agent.tell("leave")
        if threading.current_thread() is not self.own.call:
            self._watcher.join()

    # ---- The controller ----

    def _call_controller(self, port: int) -> None:
        """Tell a controller on this machine which job it has, now and whenever another comes."""
        attached = threading.Event()

        def keep_calling() -> None:
            while not self._closing.is_set():
                if line := _desk.connect(_desk.controller_name(port)):
                    with line, contextlib.suppress(OSError):
                        line.sendall(f"{self._job_id}\n".encode())
                        while line.recv(1):
                            attached.set()
                attached.set()
                self._closing.wait(_TIME_TO_CALL_AGAIN)

        threading.Thread(target=keep_calling, name="keel-tft-caller", daemon=True).start()
        attached.wait(self.own.limit)

    # ---- The watcher ----

    def _pause(self, rounds: Rounds, halt: int) -> None:
        """All stop at the first pause point that none has passed."""
        gate, incident = self.gate, Incident(self.own, rounds)
        gate.set(pause_at=-1)
        step = max(incident.meet("passed", gate.passed).values()) + 1
        gate.set(pause_at=step)
        while not gate.wait(lambda: gate.held and (gate.paused_at or 0) >= step, 0.01):
            rounds.check()
        try:
            incident.run("stream_sync")
        except Failed as failure:
            incident.report(failure)
            return
        rounds.post("stream_sync")
        rounds.collect("stream_sync", None, math.inf)
        _agent.tell("halted", epoch=rounds.epoch, halt=halt, step=gate.paused_at or step)

    def _rounds(self, epoch: int, halt: int = 0) -> Rounds:
        def is_moot(outlook: _agent.Outlook) -> bool:
            self._hear_signals(outlook)
            return self._closing.is_set() or (halt != 0 and outlook.halt != halt)

        return Rounds(epoch, str(halt), is_moot)

    def _hear_signals(self, outlook: _agent.Outlook) -> None:
        if outlook.signals != self._signals:
            self._signals = outlook.signals
            _agent.log(_agent.INFO, "got SIGTERM or SIGINT")
            _agent.tell("signal")

    def _follow(self) -> None:
        """Returns when the job is ending, or the processor is."""
        outlook, epoch, halt = _agent.look(), self.gate.epoch, 0
        while outlook.epoch and not self._closing.is_set():
            self._hear_signals(outlook)
            with contextlib.suppress(Interrupted):
                if outlook.epoch != epoch:
                    epoch, halt = outlook.epoch, 0
                    Incident(self.own, self._rounds(epoch)).go_through()
                elif outlook.halt != halt and epoch == self.gate.epoch:
                    if halt := outlook.halt:
                        self._pause(self._rounds(epoch, halt), halt)
                    else:
                        self.gate.set(pause_at=math.inf)
                elif outlook.halt != halt and (halt := outlook.halt):
                    for name in "passed", "stream_sync":  # This rank is left out, and at rest already.
                        self._rounds(epoch, halt).post(name, -1)
                else:
                    outlook = _agent.await_change(outlook, _LONGEST_SLEEP)
                    continue
            outlook = _agent.look()

    def _watch(self) -> None:
        try:
            self._follow()
        except Exception as error:
            if not isinstance(error, _lib.Error) or _agent.look().epoch:
                traceback.print_exc()
        if self._closing.is_set():
            return
        if self._manager and self.own.strategy == _agent.Strategy.DUMP:
            self._manager.heard_the_end.wait(_TIME_TO_EXIT)
        if for_mindspore() and (function := application.bind("exit", ())):
            call = _threads.Call("exit", 0, self.own.limit, function)
            call.join(self.own.limit)
            if call.error or call.is_alive():
                call.print_trouble()
                how = f"raised {_threads.describe(call.error)}" if call.error else "has not returned in time"
                with contextlib.suppress(_lib.Error):
                    message = f"the exit callback of rank {self._job.rank} {how}"
                    _agent.tell("fault", kind="exited" if call.error else "stuck", message=message)
        self.gate.set(ended=True)
        # A script that waits for the next action may have last words.
        if self.gate.report is None or not self._closing.wait(_TIME_TO_EXIT):
            exit_now()
