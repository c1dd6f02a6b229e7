"""Runs `keel diagnose`, and writes logs for it in the formats of the real programs."""

import json
import subprocess
from datetime import datetime, timedelta

from harness import DEADLINE, KEEL

START = datetime(2025, 3, 1, 10)


def keel(*words, **options):
    return subprocess.run([KEEL, *map(str, words)], capture_output=True, timeout=DEADLINE, **options)


def diagnose(*words, **options):
    done = keel("diagnose", "--json", *words, **options)
    assert done.stdout and not done.stderr, done.stderr.decode()
    found = json.loads(done.stdout)
    assert done.returncode == (found["class"] != "none")
    return found


def verdict(*words, **options):
    found = diagnose(*words, **options)
    return found["class"], found["root_ranks"]


def write(folder, files):
    """A file's content is bytes, a text, or a list of lines."""
    for name, content in files.items():
        text = "\n".join(content) + "\n" if isinstance(content, list) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def at(seconds, form):
    return (START + timedelta(seconds=seconds)).strftime(form)


def watchdog(rank, seq=7, op="ALLREDUCE", size=64, member=None, second=600):
    return (
        f"[rank{rank}]:[E{at(second, '%m%d %H:%M:%S')}.100000000 ProcessGroupNCCL.cpp:616] "
        f"[Rank {rank if member is None else member}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) "
        "ran for 600017 milliseconds before timing out."
    )


def torchrun(text, second=605):
    return f"E{at(second, '%m%d %H:%M:%S')}.100000 70 torch/distributed/elastic/api.py:869] {text}"


def failed(local, code=1, pid=None, second=605):
    return torchrun(
        f"failed (exitcode: {code}) local_rank: {local} (pid: {pid or 100 + local}) of binary: python", second
    )


def stopped(local, second=605):
    return torchrun(f"Sending process {100 + local} closing signal SIGTERM", second)


def raised(rank, message):
    return [f"[rank{rank}]: Traceback (most recent call last):", f"[rank{rank}]: {message}"]


def kernel(host, text, second=0):
    return f"{at(second, '%b %d %H:%M:%S')} {host} kernel: [ 881.100000] {text}"


def nccl_ready(host, rank, size, bus, second=None):
    stamp = "" if second is None else at(second, "[%Y-%m-%d %H:%M:%S] ")
    return (
        f"{stamp}{host}:{100 + rank}:900 [{rank % 2}] NCCL INFO comm 0x55 rank {rank} nranks {size} "
        f"cudaDev {rank % 2} nvmlDev {rank % 2} busId {bus}000 commId 0xab - Init COMPLETE"
    )


def steps(first, count=3, label=""):
    return [f"{label}step {step} loss 0.{900 - step}" for step in range(first, first + count)]


class Ascend:
    """A job's plogs in FaultDiag's layout: two ranks a worker, on devices 11 and 12."""

    def __init__(self, size=4, skew=0, ipv6=False, current=False):
        self.size, self.skew, self.ipv6, self.current = size, skew, ipv6, current
        self.files = {}

    def server(self, rank):
        return f"fd00::{rank // 2 + 1}" if self.ipv6 else f"10.0.0.{rank // 2 + 1}"

    def address(self, rank):
        return f"fd09::{rank + 1}" if self.ipv6 else f"10.9.0.{rank + 1}"

    def device(self, rank):
        return 11 + rank % 2

    def log(self, rank, second, text, level="ERROR", pid=None):
        pid = pid or 500 + rank % 2
        stamp = at(second + self.skew * (rank // 2), "%Y-%m-%d-%H:%M:%S")
        name = (
            f"worker-{rank // 2}/process_log/{'debug' if level == 'ERROR' else 'run'}/plog/plog-{pid}_1.log"
        )
        self.files.setdefault(name, []).append(
            f"[{level}] HCCL({pid},python3):{stamp}.100.200 [a.cc:1] [{pid}]{text}"
        )

    def join(self, *ranks, second=0, pid=None):
        for rank in ranks or range(self.size):
            text = f"SetupAgent rankNum[{self.size}], rank[{rank}], rootInfo identifier[world], "
            text += f"server[{self.server(rank)}%eth0], phydevId[{self.device(rank)}], "
            text += f"deviceIp[{self.address(rank)}]"
            self.log(rank, second, text, "INFO", pid)

    def enter(self, *ranks):
        for rank in ranks:
            text = f"Entry-HcclCommInitRootInfo:ranks[{self.size}], rank[{rank}], identifier[world], "
            self.log(rank, 0, f"{text}deviceLogicId[{self.device(rank)}]", "INFO")

    def time_out(self, rank, second=2000, index=7, op="AllReduce", awaits=None, count=256, group=None):
        name, size, member = group or ("world", self.size, rank)
        head = "[TaskExecStage][Timeout][Host]" if self.current else "[TaskExceptionHandler][Callback]"
        base = (
            f"tag[{op}_{name}]"
            if self.current
            else f"taskType[Notify Wait], tag[{op}_{name}], index[{index}]"
        )
        parts = [f"base information is streamID:[4], taskID[90], {base}."]
        if awaits is not None:
            parts.append(f"para information is notify id:[0x10], stage:[0], remote rank:[{awaits}].")
        parts.append(f"groupRank information is group:[{name}], rankSize[{size}], rankId[{member}].")
        if self.current:
            parts.append(
                f"opData information is deviceId[0], index[{index}], count[{count}], dataType[float32]."
            )
        for part in parts:
            self.log(rank, second, f"{head}Task run failed, {part}")

    def fail_link(self, rank, peer, second=200):
        ends = f"|  {self.address(peer)}({peer})   |  16666  |   {self.address(rank)}({rank})   |"
        self.log(rank, second, f"   {ends}  0  |  client  | time out |")
