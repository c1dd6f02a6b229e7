"""`mindio_ttp.framework_ttp`: the training framework's side. docs/migrating.md is the manual."""

import atexit
import ctypes
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from keel import _lib
from keel.tft import _checks, _processor, _threads, _torch, controller_ttp
from keel.tft._agent import Strategy
from keel.tft._application import Function, application, for_mindspore
from keel.tft._enums import Action, OptimizerType, RepairType, ReportState
from keel.tft._incident import TIME_TO_HEAR
from keel.tft._processor import Options, Processor
from keel.tft.controller_ttp import tft_destroy_controller, tft_init_controller, tft_start_controller
from keel.tft.utils import tft_can_do_uce_repair

__all__ = [
    "Action",
    "OptimizerType",
    "RepairType",
    "ReportState",
    "get_device",
    "get_mindio_export_version",
    "set_mindio_export_version",
    "tft_can_do_uce_repair",
    "tft_destroy_controller",
    "tft_destroy_processor",
    "tft_end_updating_os",
    "tft_exception_handler",
    "tft_get_reboot_type",
    "tft_get_repair_step",
    "tft_get_repair_type",
    "tft_init_controller",
    "tft_init_processor",
    "tft_is_reboot_node",
    "tft_pause_train",
    "tft_register_clean_handler",
    "tft_register_decrypt_handler",
    "tft_register_exception_handler",
    "tft_register_exit_handler",
    "tft_register_rebuild_group_handler",
    "tft_register_rename_handler",
    "tft_register_repair_handler",
    "tft_register_rollback_handler",
    "tft_register_save_ckpt_handler",
    "tft_register_stop_handler",
    "tft_register_stream_sync_handler",
    "tft_register_zit_downgrade_rebuild_handler",
    "tft_register_zit_upgrade_rebuild_handler",
    "tft_register_zit_upgrade_repair_handler",
    "tft_register_zit_upgrade_rollback_handler",
    "tft_report_error",
    "tft_report_load_ckpt_step",
    "tft_reset_limit_step",
    "tft_set_dp_group_info",
    "tft_set_optimizer_replica",
    "tft_set_step_args",
    "tft_start_controller",
    "tft_start_copy_os",
    "tft_start_processor",
    "tft_start_updating_os",
    "tft_wait_next_action",
]

_Result = TypeVar("_Result")

# Without a recovery for them to answer, these would wait for ever.
_ANSWERS = ReportState.RS_NORMAL, ReportState.RS_STEP_FINISH, ReportState.RS_PREREPAIR_FINISH

_options: Options | None = None
_running: Processor | None = None
_patterns: dict[str, tuple[ReportState, Callable[[str], object] | None]] = {
    "FORCE STOP": (ReportState.RS_NORMAL, None),
    "UCE ERROR": (ReportState.RS_UCE, None),
    "HBM MULTI BIT ECC": (ReportState.RS_UCE, None),
    "ARF FINISH": (ReportState.RS_PREREPAIR_FINISH, None),
    "STEP FINISH": (ReportState.RS_STEP_FINISH, None),
    "HCCL OP RETRY FAILED": (ReportState.RS_HCCL_FAILED, None),
    "SUSPECT REMOTE ERROR": (ReportState.RS_HCCL_FAILED, None),
}


def _started() -> Processor:
    if not _running:
        raise _lib.Error(
            "the processor is not running: call tft_init_processor and tft_start_processor first"
        )
    return _running


def _check_step(step: int, lowest: int) -> int:
    if not hasattr(step, "__index__") or not lowest <= int(step) < 2**63 - 1:
        raise _lib.Error(f"a step must be a whole number from {lowest}, not {step!r}")
    return int(step)


def _choose_store() -> None:
    if not for_mindspore() and _lib.setting("use-agent-store"):
        _torch.use_agents_store()


# ---- The processor ----


def tft_init_processor(
    rank: int,
    world_size: int,
    enable_local_copy: bool,
    enable_tls: bool = True,
    tls_info: str = "",
    enable_uce: bool = True,
    enable_arf: bool = False,
    enable_zit: bool = False,
) -> None:
    global _options
    _checks.check_job("tft_init_processor", rank, 0, world_size, enable_local_copy, enable_zit)
    _options = Options(rank, world_size, *map(bool, (enable_local_copy, enable_uce, enable_arf, enable_zit)))
    application.device = _torch.device()
    _choose_store()


def tft_start_processor(master_ip: str, port: int, local_ip: str = "") -> None:
    """Join the job. A controller on this machine that has the same port becomes its manager."""
    global _running
    _checks.check_address("tft_start_processor", master_ip, port)
    _checks.check_address("tft_start_processor", local_ip or master_ip, port)
    if not _options or _running:
        raise _lib.Error("tft_start_processor comes once, after tft_init_processor")
    try:
        _running = Processor(_options, master_ip, port, controller_ttp._manager())
    except _lib.Error as error:
        _checks.refuse_start(error)
    _lib.library().keel_binding_set_bracket(_bracket)


@atexit.register
def tft_destroy_processor() -> None:
    global _running, _options
    if _running:
        _running.close()
        _lib.library().keel_binding_set_bracket(None)
    _running = _options = None


def tft_is_reboot_node() -> bool:
    return _started().is_replacement


def tft_get_reboot_type() -> str:
    return "hot switch" if _started().came_for == Strategy.MIGRATE else "arf"


def get_device() -> int | None:
    return application.device


def set_mindio_export_version(framework_type: str) -> None:
    """These frameworks stop and clean before a dump, and pass on the decorated call's arguments."""
    if framework_type not in ("MindSpeed", "MindSpeed-LLM"):
        raise _lib.Error(f"the framework must be MindSpeed or MindSpeed-LLM, not {framework_type!r}")
    application.framework = framework_type
    os.environ["TTP_STOP_CLEAN_BEFORE_DUMP"] = "1"


def get_mindio_export_version() -> str | None:
    return application.framework


# ---- The state ----


def _check_group(rank: int, ranks: object) -> list[int]:
    world = _options.world if _options else sys.maxsize
    if (
        not isinstance(ranks, list | tuple)
        or not all(isinstance(member, int) and 0 <= member < world for member in ranks)
        or len(set(ranks)) < len(ranks)
        or rank not in ranks
    ):
        raise _lib.Error(
            f"a group must list distinct ranks of the job, {rank} among them, not {ranks!r:.200}"
        )
    return list(ranks)


def tft_set_optimizer_replica(rank: int, replica_info: Sequence[Mapping[str, Any]]) -> None:
    """For each optimizer, dense first: its `rank_list`, and the `replica_cnt` of each shard in there."""
    layout = [(_check_group(rank, info.get("rank_list")), info.get("replica_cnt")) for info in replica_info]
    checked = []
    for ranks, replicas in layout:
        if not isinstance(replicas, int) or replicas < 1 or len(ranks) % replicas:
            raise _lib.Error(
                f"replica_cnt must divide the group's size of {len(ranks)}; {replicas!r} does not"
            )
        if for_mindspore() and replicas != len(ranks):
            raise _lib.Error(
                f"with MINDIO_FOR_MINDSPORE, replica_cnt must be the group's size of {len(ranks)}"
            )
        checked.append((ranks, replicas))
    if not checked:
        raise _lib.Error("replica_info names no optimizer")
    application.layout = checked


def tft_set_dp_group_info(rank: int, dp_rank_list: list[int]) -> None:
    application.dp_group = _check_group(rank, dp_rank_list)


def tft_set_step_args(args: object) -> None:
    """What callbacks get as `args`."""
    if args is not None and not application.framework:
        application.args = args


def tft_start_copy_os() -> None:
    """The local copy of the optimizer's state is being overwritten."""
    _started().gate.set(backup=-1)


def tft_start_updating_os(backup_step: int = -1) -> None:
    """Blocks while a fault is dealt with, and may then raise RuntimeError("FORCE STOP")."""
    processor, backup = _started(), _check_step(backup_step, -1)
    processor.gate.start_updating(backup if processor.options.local_copy else -1)


def tft_end_updating_os(step: int) -> None:
    _started().end_updating(_check_step(step, 1))


def tft_pause_train(cur_step: int) -> None:
    """Blocks while the job is paused. A migration ends that with RuntimeError("STEP FINISH")."""
    processor = _started()
    processor.has_pause_point = True
    processor.gate.pause_point(_check_step(cur_step, 0))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_bool, ctypes.c_int64)  # type: ignore[untyped-decorator]
def _bracket(finished: bool, step: int) -> int:
    """The calls of include/keel/tft.h."""
    try:
        (tft_end_updating_os if finished else tft_start_updating_os)(step)
    except RuntimeError:
        return 1
    return 0


# ---- Faults ----


def tft_report_error(error_type: ReportState | int, error_code: str = "") -> None:
    """After RS_UNKNOWN this process is ended, as one that has failed."""
    if error_type not in list(ReportState):
        raise _lib.Error(f"{error_type!r} is no ReportState")
    _started().report(ReportState(error_type), str(error_code)[:15], "")


def tft_wait_next_action() -> Action:
    """Wait for the repair; after RS_INIT_FINISH only until the groups are rebuilt."""
    return _started().gate.await_action()


def tft_reset_limit_step() -> None:
    """Let a training thread that is held in the bracket out, with RuntimeError("FORCE STOP")."""
    if (gate := _started().gate).is_interrupted():
        gate.set(stop_with=gate.stop_with or "FORCE STOP")


def tft_get_repair_step() -> int:
    return _running.own.repair_step if _running else 0


def tft_get_repair_type() -> str:
    strategy = _running.own.strategy if _running else Strategy.NONE
    strategy = Strategy.RECOVER if strategy == Strategy.MIGRATE else strategy
    return str(strategy) if strategy in (Strategy.DUMP, Strategy.RETRY, Strategy.RECOVER) else "unknow"


def tft_report_load_ckpt_step(step: int) -> None:
    """From a repair callback that has loaded the periodic checkpoint."""
    _started().own.loaded_step = _check_step(step, 0)


def tft_register_exception_handler(
    fault_pattern: str, fault_type: str, fault_handle: Callable[[str], object]
) -> None:
    """An error whose text has the pattern is reported as that ReportState. The handle gives its code."""
    _checks.check_callable(fault_handle)
    if not isinstance(fault_pattern, str) or not fault_pattern or fault_type not in ReportState.__members__:
        raise _lib.Error(
            f"expected a pattern and a ReportState's name, not {fault_pattern!r} and {fault_type!r}"
        )
    _patterns[fault_pattern] = ReportState[fault_type], fault_handle


def _classify(error: Exception) -> tuple[ReportState, str]:
    text = str(error) if isinstance(error, RuntimeError) else ""
    if "HBM MULTI BIT ECC" in text:
        stamp = re.search(r"time us=(\d+)", text)
        if not tft_can_do_uce_repair(int(stamp[1]) if stamp else None):
            return ReportState.RS_UCE_CORRUPTED, ""
    for pattern, (state, handle) in reversed(_patterns.items()):
        if pattern in text and (state not in _ANSWERS or _started().awaits_recovery(TIME_TO_HEAR)):
            return state, str(handle(text) or "")[:15] if handle else ""
    return ReportState.RS_NORMAL if _started().is_bystander(error) else ReportState.RS_UNKNOWN, ""


def tft_exception_handler(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Report the errors of the training function, wait for the repair, and call it again."""
    _checks.check_callable(func)

    @functools.wraps(func)
    def wrapper(*given: object, **keywords: object) -> _Result:
        args = application.args = given if application.framework else list(given)
        while True:
            try:
                result = func(*args, **keywords)
                if not _running or _running.await_the_others():
                    break
            except Exception as error:
                if not _running:
                    raise
                state, code = _classify(error)
                if state == ReportState.RS_UNKNOWN and not _running.is_alone:
                    traceback.print_exc()
                _running.report(state, code, _threads.describe(error))
                if _running.is_alone:
                    raise
            if tft_wait_next_action() == Action.EXIT:
                _processor.exit_now()
        tft_destroy_processor()
        if "MINDX_TASK_ID" not in os.environ:
            tft_destroy_controller()
        return result

    return wrapper


# ---- Callbacks. Each fails by raising. ----


def _registrar(name: str, signature: str) -> Callable[..., None]:
    def register(func: Function, ctx: object = None) -> None:
        _checks.check_callable(func)
        application.handlers[name] = func, ctx

    register.__name__ = register.__qualname__ = f"tft_register_{name}_handler"
    register.__doc__ = signature
    return register


tft_register_save_ckpt_handler = _registrar(
    "save_ckpt", "(step, save_info, args, ctx): write this rank's part to a temporary place."
)
tft_register_rename_handler = _registrar(
    "rename", "(step, args), or for MindSpore (step, ctx): publish the checkpoint. It may return its path."
)
tft_register_exit_handler = _registrar("exit", "(ctx): the job is ending. Only for MindSpore.")
tft_register_stop_handler = _registrar("stop", "(args, ctx): unblock the training thread.")
tft_register_clean_handler = _registrar(
    "clean",
    "(is_uce_error, args, ctx): drain what is left. Returns 0, 1 if it fails, 2 if the state is unharmed.",
)
tft_register_rebuild_group_handler = _registrar(
    "rebuild_group", "(fault_ranks, args, ctx): make the communication groups anew."
)
tft_register_repair_handler = _registrar(
    "repair", "(step, need_rebuild, error_ranks, repair_info, args, ctx): send or receive state."
)
tft_register_rollback_handler = _registrar(
    "rollback", "(step, args, ctx): set the data's position and the schedules to that step."
)
tft_register_stream_sync_handler = _registrar("stream_sync", "(): drain the device for a pause.")
tft_register_zit_downgrade_rebuild_handler = _registrar(
    "zit_downgrade_rebuild", "(dp_ranks, all_ranks, args, params): make the smaller groups."
)
tft_register_zit_upgrade_rebuild_handler = _registrar(
    "zit_upgrade_rebuild", "(ranks, args, params): make the full groups."
)
tft_register_zit_upgrade_repair_handler = _registrar(
    "zit_upgrade_repair", "As repair, with `params` in place of `ctx`."
)
tft_register_zit_upgrade_rollback_handler = _registrar(
    "zit_upgrade_rollback", "As rollback, with `params` in place of `ctx`."
)


def tft_register_decrypt_handler(decryptor: Callable[[str], str] | None) -> None:
    """Checked, but never called: ranks hold no private key, as only agents talk between machines."""
    if decryptor is not None:
        _checks.check_callable(decryptor)


if "torch" in sys.modules:
    _choose_store()
