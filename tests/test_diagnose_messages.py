"""The words of launchers, schedulers and libraries for one kind of fault, and like words in healthy logs."""

import pytest
from diagnosing import failed, raised, steps, stopped, verdict, watchdog, write

NCCL = "n0:100:900 [0] "
NCCL_FAILS = raised(0, "torch.distributed.DistBackendError: NCCL error in: a.cpp:9")
BAR = "Loading checkpoint shards:  25%|##   | 2/8 [00:40<02:00, 20.0s/it]"
EVICTED = ["Status:   Failed", "Reason:   Evicted", "Message:  The node was low on resource: {}."]


def proxy_fails(why):
    return [
        NCCL + "NCCL INFO comm 0x55 rank 0 nranks 4 cudaDev 0 busId 3b000 commId 0xab - Init START",
        NCCL + f"a.cc:9 NCCL WARN {why}",
        NCCL + "a.cc:9 NCCL WARN [Proxy Service 0] Failed to execute operation Connect from rank 0",
        *NCCL_FAILS,
        f"[rank0]: {why}",
        stopped(1),
        failed(0),
    ]


FAULTS = [
    ("crash-signal", [2], "ERROR:launcher:Rank 2 crashed with exit code -6"),
    ("crash-signal", [2], "launcher: rank 2 (pid 82) died with exit code -11"),
    ("crash-signal", [], "solver:82 terminated with signal 11 at PC=4011 SP=7ffd."),
    ("crash-signal", [], "solver: received signal 7"),
    ("scheduler-kill", [], "Job exceeded its walltime limit. Job was aborted"),
    ("scheduler-kill", [], "MOAB_INFO:  job exceeded wallclock limit"),
    ("scheduler-kill", [], "03/01/2025 10:00:00;0008;PBS_Server;Job;7.s;Job deleted at request of root@s"),
    ("scheduler-kill", [], "job cancelled - job preempted"),
    ("scheduler-kill", [], "TERM_FORCE_OWNER: job killed by owner without time for cleanup."),
    ("scheduler-kill", [], "failed 37 : qmaster enforced h_rt, h_cpu, or h_vmem limit"),
    ("device-oom", [], "E a.cc:9] failed to allocate 8.00GiB (8589934592 bytes) from device: hipError_t(2)"),
    ("device-oom", [], "E a.cc:9] hipMalloc: HIP_ERROR_OutOfMemory"),
    (
        "device-oom",
        [],
        ["cudaMalloc(&a, n) failed with out of memory", "an illegal memory access was encountered"],
    ),
    ("device-oom", [], "Cannot reserve 64 MiB as there is only 1 MiB free device memory left"),
    ("device-oom", [3], "amrex::Abort::3::HIP error in file a.cpp line 9 hipErrorOutOfMemory !!!"),
    ("host-oom", [], "cudaMallocHost failed: out of memory"),
    ("host-oom", [], [line.format("memory") for line in EVICTED]),
    ("disk-full", [], [line.format("ephemeral-storage") for line in EVICTED]),
    ("scheduler-kill", [], [line.format("pids") for line in EVICTED]),
    ("host-oom", [1], [BAR + stopped(0), failed(1, -9)]),
    ("host-oom", [1], BAR + failed(1, -9)),
    ("crash-signal", [1], [BAR, *steps(1), stopped(0), failed(1, -9)]),
    ("link-setup", [], [NCCL + "NCCL INFO /src/rccl/transport.cc:9 -> 3", "n0: Test NCCL failure a.cu:9"]),
    ("device-oom", [0], proxy_fails("Cuda failure 2 'out of memory'")),
    ("shm-exhausted", [0], proxy_fails("Error while creating shared memory segment /dev/shm/nccl-a")),
    (
        "link-setup",
        [],
        [NCCL + "a.cc:9 NCCL WARN [Proxy Service 2] Failed to execute operation Connect", "x"],
    ),
    (
        "link-setup",
        [0],
        "Abort(6) (rank 0 in comm 0): Fatal error in PMPI_Comm_connect: Invalid port, error stack:",
    ),
    ("link-setup", [], [NCCL + "a:9 NCCL WARN NET/OFI aws-ofi-nccl initialization failed", *NCCL_FAILS]),
    ("link-setup", [], [*NCCL_FAILS, "[rank0]: Failed to find reverse path from remNode 0/2 to node 0/7"]),
    ("device-kernel-error", [], "[FATAL ERROR]: HIP failure: 'invalid device pointer'"),
    ("device-oom", [], "[FATAL ERROR]: HIP failure: 'out of memory'"),
    (
        "unknown",
        [3],
        "[ERROR] ME(7:28,MainProcess):2025-03-01-10:00:00.100.200 [a.py:9] Time out nodes are ['3']",
    ),
    ("scheduler-kill", [], "solver: Received signal 15 - EXITING"),
    ("scheduler-kill", [], "forrtl: error (78): process killed (SIGTERM)"),
    ("data-io", [], ["File locking failed in ADIOI_Set_lock(fd 12)", "ADIOI_Set_lock:offset 0, length 8"]),
    ("data-io", [1], ["[mov @ 0x55] moov atom not found", "RuntimeError: no frames", stopped(0), failed(1)]),
    ("collective-mismatch", [], [NCCL + "init.cc:9 NCCL WARN Mismatched collective detected", failed(0)]),
    ("bad-config", [1], [*raised(1, "AssertionError: 6 is not divisible by 4"), stopped(0), failed(1)]),
    ("bad-config", [1], [*raised(1, "AssertionError: local-rank is not rank % 8"), stopped(0), failed(1)]),
]

HEALTHY = [
    [NCCL + "NCCL INFO misc/socket.cc:47 -> 3", NCCL + "NCCL INFO group.cc:64 -> 3 [Async thread]", "bye"],
    [NCCL + "a.cc:9 NCCL WARN [Proxy Service 0] Failed to execute operation Close from rank 0", "bye"],
    [NCCL + "NCCL INFO group.cc:64 -> 2 [Async thread]", *steps(1), "Training finished."],
    ["E a.cc:9] failed to allocate 8.00GiB (8589934592 bytes) from device: HIP_ERROR_OutOfMemory", *steps(1)],
    ["monitor: received signal 10, writing the state", "helper terminated with signal 15", *steps(1)],
    ["launcher: rank 2 (pid 82) exited with exit code 0"],
    ["Resource_List.walltime = 72:00:00", "the job is deleted if it exceeds its walltime limit", *steps(1)],
    [BAR, *steps(1)],
    ["CUDA out of memory. Tried to allocate 2 GiB; attempting to recover", "halving the batch"],
]

# Each is printed by jobs that then run well.
NOISE = [
    NCCL + "a:9 NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
    NCCL + "a:9 NCCL WARN NET/OFI OFI fi_getinfo() call failed: No data available",
    NCCL + "ras/client_support.cc:9 NCCL WARN Call to bind failed: Address already in use",
    "libfabric:82::core:core:fi_getinfo_():9<warn> provider usnic returned -61 (No data available)",
    "libibverbs: Warning: couldn't load driver 'a.so': a.so: cannot open shared object file",
    "E cuda_driver.cc:9] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected",
    "/v/bitsandbytes/libbitsandbytes_cpu.so: undefined symbol: cadam32bit_grad_fp32",
    "'([Errno 101] Network is unreachable)' thrown while requesting HEAD https://hub.invalid/a",
    "[mov,mp4 @ 0x55d0] moov atom not found",
    "12.1 does not match the version torch was compiled with 12.4 but since the APIs are compatible",
    "[n0:00082] Error: coll_hcoll_module.c:9 - mca_coll_hcoll_comm_query() Hcol library init failed",
    "ERROR: Detected MOFED driver 5.4, but this container has version 5.1.",
    "[rank0]:E0301 10:00:00.1 82 torch/_inductor/select_algorithm.py:9] OutOfResources: out of resource",
    "Could not load the custom kernel for attention: Error building extension 'a'",
    "[nltk_data] Error loading punkt: <urlopen error [Errno 101] Network is unreachable>",
    "Error fetching version info <urlopen error [Errno 101] Network is unreachable>",
    "mkdir -p failed for path /a/matplotlib: [Errno 30] Read-only file system: '/a'",
    "Ignored error while writing commit hash to /a: [Errno 30] Read-only file system: '/a'",
    "Could not cache non-existence of file. Will ignore error and continue. Error: Disk quota exceeded",
    "Failed to allocate directory watch: Too many open files",
    "cat: write error: Broken pipe",
    "+ trap 'echo Received SIGTERM' TERM",
    "++ echo 'No space left on device'",
]
ENDS = [
    ("none", [], []),
    ("app-exception", [1], [*raised(1, "KeyError: 1"), stopped(0), failed(1)]),
    ("crash-signal", [1], [stopped(0), failed(1, -11)]),
    ("collective-timeout", [], [watchdog(rank) for rank in range(4)]),
]


def judge(folder, lines):
    return verdict(write(folder, {"job.log": lines if isinstance(lines, list) else [lines]}))


@pytest.mark.parametrize(("kind", "ranks", "lines"), FAULTS)
def test_a_fault_has_its_class(tmp_path, kind, ranks, lines):
    assert judge(tmp_path, lines) == (kind, ranks)


@pytest.mark.parametrize("lines", HEALTHY)
def test_a_healthy_log_is_no_fault(tmp_path, lines):
    assert judge(tmp_path, lines) == ("none", [])


@pytest.mark.parametrize("line", NOISE)
def test_noise_at_the_start_changes_no_verdict(tmp_path, line):
    for kind, ranks, end in ENDS:
        assert judge(tmp_path, [line, "building the model", *end]) == (kind, ranks)
