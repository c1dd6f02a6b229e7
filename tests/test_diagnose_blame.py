"""Whose failure it is, where labels are odd or missing, and which of two accounts of it counts."""

import pytest
from diagnosing import (
    at,
    diagnose,
    failed,
    kernel,
    raised,
    steps,
    stopped,
    torchrun,
    verdict,
    watchdog,
    write,
)

OOM = "torch.OutOfMemoryError: CUDA out of memory."
CLOSED = "RuntimeError: Connection closed by peer [10.0.0.2]:4711"
CANCELLED = "slurmstepd: error: *** {} ON n1 CANCELLED AT 2025-03-01T10:20:00{} ***"
TIME_LIMIT = CANCELLED.format("JOB 7", " DUE TO TIME LIMIT")
SEGFAULT = "srun: error: n2: task 3: Segmentation fault"
FRAME = ['  File "a.py", line 9, in f', "    g()"]
CHAINED = "The above exception was the direct cause of the following exception:"
WORKER_DIED = "RuntimeError: DataLoader worker (pid(s) 9) exited unexpectedly"
HANG_UP = "Received 1 death signal, shutting down workers"
WAITS = [watchdog(0), watchdog(1)]
KILLED = "Out of memory: Killed process {} (python)"
XID = "NVRM: Xid (PCI:0000:5e:00): 31, pid=9, MMU Fault"
LAUNCHED = "  Rank {} has launched up to operation {} -- GPU 0"
UNPLACED = "5m Warning FailedScheduling pod/a-0 0/4 nodes are available"
FAILED_SEND = "OFI poll failed (ofi_events.c:1077:Input/output error - PTLTE_NOT_FOUND)"
REQUEUED = ["keel: got SIGTERM; saving the last snapshot", "keel: resuming at step 9 from checkpoint a"]
POWER_OFF = "System is powering down."
NCCL_VERSION = "[rank{}]:n1:1:1 [0] NCCL INFO NCCL version 2.{}+cuda12"


def summary(*ranks, host="n1"):
    entry = "  host      : {1}\n  rank      : {0} (local_rank: {0})\n  exitcode  : 1 (pid: 10{0})"
    return [failed(ranks[0]), *(entry.format(rank, host) for rank in ranks)]


def timed(second, count):
    return [f"{at(second, '%Y-%m-%d %H:%M:%S')} {step}" for step in steps(1, count)]


def stack(local, frame):
    process = f"Process {80 + local}: python a.py --local-rank={local}"
    return [process, f'Thread {80 + local} (idle): "MainThread"', f"    {frame}"]


BARRIER = "barrier (torch/distributed/distributed_c10d.py:9)"

CASES = {
    "a logger's own rank field": ("device-oom", [3], [f"10:00 - run - ERROR - [RANK 3] {OOM}"]),
    "a rank after the message": ("disk-full", [3], ["No space left on device on rank 3"]),
    "a peer's rank is not the writer's": ("disk-full", [], ["got from rank 3: No space left on device"]),
    "Ray folds like lines": ("device-oom", [], [f"(W pid=8) [rank6]: {OOM} [repeated 7x across cluster]"]),
    "Ray's table of ranks": (
        "crash-signal",
        [1],
        [
            "- (ip=10.0.0.2, pid=51) world_rank=1, local_rank=0",
            "(W pid=51, ip=10.0.0.2) *** SIGSEGV received",
        ],
    ),
    "a checkpoint relays another rank's error": (
        "disk-full",
        [3],
        ["[rank0]: Traceback (most recent call last): (RANK 3)", "[rank0]: No space left on device"],
    ),
    "DeepSpeed's kills give the local ranks": (
        "host-oom",
        [2],
        {
            "job.log": [
                *(f"Killing subprocess {pid}" for pid in range(100, 104)),
                "exits with return code = -9",
            ],
            "dmesg": [kernel("n1", KILLED.format(102))],
        },
    ),
    "all print it without a label": ("app-exception", [], [*["KeyError: 1"] * 2, stopped(0), failed(1)]),
    "one prints it twice": (
        "app-exception",
        [1],
        ["KeyError: 1", CHAINED, "KeyError: 1", stopped(0), failed(1)],
    ),
    "all exit at once": ("device-oom", [], [*raised(0, OOM), *summary(0, 1, 2)]),
    "the others exit for the lost peer": ("device-oom", [0], [*raised(0, OOM), CLOSED, *summary(0, 1, 2)]),
    "an exception with any name": ("app-exception", [1], [*FRAME, "lib.errors.Stalled: 7", failed(1)]),
    "such a name elsewhere": ("unknown", [1], ["lib.errors.Stalled: 7", failed(1)]),
    "a helper's error above the fatal one": (
        "device-oom",
        [1],
        ["requests.exceptions.ReadTimeout: dashboard", *raised(1, OOM), failed(1)],
    ),
    "a label on a line that is no exception": (
        "none",
        [],
        ["[rank0]: CUDA out of memory, halving", *steps(1)],
    ),
    "an error line long before the end": ("none", [], ["[ERROR] no NVMe", *["reading"] * 200]),
    "srun cancels, then tells why": ("crash-signal", [3], [CANCELLED.format("STEP 7.0", ""), SEGFAULT]),
    "a crash while the job is cancelled": ("scheduler-kill", [], [CANCELLED.format("JOB 7", ""), SEGFAULT]),
    "a loader dies at the time limit": ("scheduler-kill", [], [*raised(1, WORKER_DIED), TIME_LIMIT]),
    "a loader died before it": ("crash-signal", [1], [*raised(1, WORKER_DIED), failed(1), TIME_LIMIT]),
    "a hang until the limit": ("collective-timeout", [], ["monitor: no progress for 600 s", TIME_LIMIT]),
    "a requeued job resumes": ("none", [], [TIME_LIMIT, "Resuming from step-9", *steps(9)]),
    "Keel resumes in the same file": ("disk-full", [1], [*REQUEUED, *raised(1, "No space left on device")]),
    "it resumes nothing": ("scheduler-kill", [], [TIME_LIMIT, "Resuming from step-9"]),
    "one node's end starts the waits": ("scheduler-kill", [], {"a": [torchrun(HANG_UP, 1)], "b": WAITS}),
    "one node is ended after them": ("collective-timeout", [], {"a": [torchrun(HANG_UP, 610)], "b": WAITS}),
    "a preempted pod's peers wait": ("scheduler-kill", [], {"a": ["Preempted by pod 7"], "b": WAITS}),
    "garbage after a timeout": (
        "collective-timeout",
        [],
        [
            *WAITS,
            "[rank1]: DDP expects same model across all ranks, but Rank 1 has 9 params, while rank 0 has 0",
        ],
    ),
    "the store is lost in training": ("unknown", [], [*steps(1), "RendezvousConnectionError: failed"]),
    "a failed connection blames no silent rank": (
        "link-setup",
        [],
        ["world_size=2", "[rank0]: waiting", *raised(1, "Gloo connectFullMesh failed")],
    ),
    "no route at the start": ("link-setup", [], ["OSError: No route to host"]),
    "no route in training": ("network-link", [], [*steps(1), "OSError: No route to host"]),
    "the network's I/O error is no disk's": ("link-setup", [], ["UCX  ERROR ibv_open: Input/output error"]),
    "the task that srun did not stop": (
        "unknown",
        [2],
        [CANCELLED.format("STEP 7.0", " DUE TO TASK FAILURE"), "srun: error: n1: tasks 0-1,3: Terminated"],
    ),
    "a nameless death and a named loss": (
        "crash-signal",
        [1],
        ["Communication error with rank 1", "=   EXIT CODE: 11"],
    ),
    "one finds the others gone": ("collective-timeout", [2], [*WAITS, *raised(2, CLOSED)]),
    "two do": ("collective-timeout", [], [*WAITS, *raised(2, CLOSED), *raised(3, CLOSED)]),
    "a pod that ran had found a node": ("none", [], {"events": [UNPLACED], "a.log": steps(1)}),
    "the error in Open MPI's help": ("disk-full", [], ["  Error:     No space left on device"]),
    "a host is shut down": ("scheduler-kill", [], {"a": [CLOSED], "b": [kernel("n2", POWER_OFF)]}),
    "but was yesterday": ("unknown", [], {"a": [torchrun(CLOSED)], "b": [kernel("n2", POWER_OFF, -86400)]}),
    "MPI cannot start": ("link-setup", [], ["Fatal error in PMPI_Init: Other MPI error"]),
    "the odd version of NCCL": (
        "version-mismatch",
        [2],
        [*(NCCL_VERSION.format(n, 21 + n // 2) for n in range(3)), "Message truncated : received 9 bytes"],
    ),
    "a full /dev/shm behind a semaphore": (
        "shm-exhausted",
        [1],
        ['[rank1]:   File "/v/multiprocessing/synchronize.py", line 9', "[rank1]: No space left on device"],
    ),
    "a pod's only rank": (
        "host-oom",
        [1],
        {"a-1.log": steps(1, label="[rank1]:"), "pods": ["a-1   0/1   OOMKilled   0   5m"]},
    ),
    "a container on a node of another name": (
        "host-oom",
        [1],
        {"pod-1.log": [stopped(0), failed(1, -9)], "messages": [kernel("n7", KILLED.format(88123), 600)]},
    ),
    "a pod finds no node": ("bad-config", [], [UNPLACED]),
    "then it does": ("none", [], [UNPLACED, "4m Normal Scheduled pod/a-0 Successfully assigned t/a-0 to n2"]),
    "the job outlives a kernel's report": ("none", [], {"a": timed(300, 3), "b": [kernel("n1", XID)]}),
    "it stops at one": ("device-kernel-error", [], {"a": timed(-5, 3), "b": [kernel("n1", XID)]}),
    "a good end with a loss that stayed NaN": (
        "numerical",
        [],
        [*steps(1), *["step 9 loss nan"] * 3, "Training complete."],
    ),
    "two containers' launchers have one pid": (
        "app-exception",
        [1],
        [*raised(1, "KeyError: 1"), *summary(1, host="n2"), watchdog(0), *summary(0)],
    ),
    "sends fail before srun tells of the crash": ("crash-signal", [3], [FAILED_SEND, SEGFAULT]),
    "failed sends end in an abort": ("network-link", [], [FAILED_SEND, "srun: error: n2: task 3: Aborted"]),
    "Open MPI 5 names the process in one line": (
        "app-exception",
        [5],
        ["Fortran runtime error: Index '0'", "   Process name: [prterun-n1-81@1,5] Exit code:    2"],
    ),
    "the launcher is not installed": ("bad-config", [], ["job.sh: line 14: torchrun: command not found"]),
    "another command is not": ("none", [], ["job.sh: line 2: module: command not found"]),
    "a batch script from Windows": (
        "bad-config",
        [],
        ["sbatch: error: Batch script contains DOS line breaks"],
    ),
    "NCCL's monitor": ("collective-timeout", [1], [LAUNCHED.format(0, 78), LAUNCHED.format(1, 77)]),
    "the flight recorder": ("collective-timeout", [3, 5], [*WAITS, "missing ranks: {3, 5}"]),
    "py-spy's stacks": (
        "collective-timeout",
        [2],
        [*stack(0, BARRIER), *stack(1, BARRIER), *stack(2, "load (a.py:9)")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(tmp_path, name):
    kind, ranks, files = CASES[name]
    assert verdict(write(tmp_path, files if isinstance(files, dict) else {"job.log": files})) == (kind, ranks)


@pytest.mark.parametrize(
    ("name", "more", "hosts"),
    [
        ("gn-31.log", [], ["gn-31"]),
        ("nid001234.log", [], ["nid001234"]),
        ("llama-88123.out", [], []),
        ("llama.o88123", [], []),
        ("gpt2.log", ["keel: rank 1 (pid 9) on n2 exited with status 1"], ["n2"]),
    ],
)
def test_a_file_is_not_always_named_for_its_host(tmp_path, name, more, hosts):
    assert diagnose(write(tmp_path, {name: [*raised(1, OOM), *more]}))["root_hosts"] == hosts
