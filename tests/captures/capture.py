"""Inject real faults into jobs on this machine, and keep what they print in logs/.

    .venv/bin/python tests/captures/capture.py [torchrun] [mpirun] [slurm]

Needs PyTorch and Open MPI and, for Slurm, root and Debian's slurmctld, slurmd, slurm-client and munge.
Everything listens on loopback. test_diagnose_captures.py has the verdict that each log must give.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOST = socket.gethostname().split(".")[0]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl": "self,tcp"}
ENVIRONMENT |= {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}
SLURM_CONF = """ClusterName=t
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=26817
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={dir}/munge.sock
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={dir}
SlurmdSpoolDir={dir}/%n
SlurmctldPidFile={dir}/ctld.pid
SlurmdPidFile={dir}/%n.pid
TmpFS={dir}/%n
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
KillWait=2
NodeName=n[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[26821-26822] CPUs=4
PartitionName=p Nodes=ALL Default=YES State=UP
"""


def capture(name, command, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        env=ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    )
    text = (
        done.stdout.decode(errors="replace").replace(sys.prefix, "/opt/venv").replace(sys.base_prefix, "/usr")
    )
    for before, after in [(str(HERE), "/srv/job"), (f"[{HOST}:", "[ws1:"), (f" {HOST}", " ws1")]:
        text = text.replace(before, after)
    (HERE / "logs" / f"{name}.log").write_text(text)
    print(name, "exited with", done.returncode, flush=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(_scratch):
    def job(fault, *flags, port=None):
        address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
        return [*TORCHRUN, "--nproc-per-node=3", *address, *flags, HERE / "faulty.py", fault]

    faults = (
        "healthy exception kill segfault exit hang disk-full fd-limit host-oom missing-file size all-raise"
    )
    for fault in [*faults.split(), "terminate"]:
        capture(f"torchrun-{fault}", job(fault))
    capture("torchrun-size-detail", job("size", "--tee=3"), TORCH_DISTRIBUTED_DEBUG="DETAIL")
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    capture(
        "torchrun-restart",
        job("restart", "--max-restarts=1", *rendezvous),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        capture("torchrun-port", job("healthy", port=taken.getsockname()[1]))


def build_mpi_job(scratch):
    program = scratch / "faulty"
    subprocess.run(["mpicc", "-x", "c", HERE / "faulty_mpi.c.txt", "-o", program], check=True)
    return program


def mpirun(scratch):
    launcher, program = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 4], build_mpi_job(scratch)
    for fault in ["healthy", "segfault", "kill", "exit", "abort", "disk-full", "size"]:
        capture(f"mpirun-{fault}", [*launcher, program, fault])
    capture("mpirun-segfault-tagged", [*launcher, "--tag-output", program, "segfault"])
    capture("mpirun-time-limit", [*launcher, "--timeout", 5, program, "hang"])
    capture("mpirun-slots", ["mpirun", "--allow-run-as-root", "-n", 4096, program, "healthy"])


@contextmanager
def daemon(*command):
    process = subprocess.Popen([str(word) for word in command], env=ENVIRONMENT, stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "Slurm did not come up"
        time.sleep(0.2)


def start_slurm(stack, scratch):
    (scratch / "slurm.conf").write_text(SLURM_CONF.format(host=HOST, dir=scratch))
    (scratch / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (scratch / "munge.key").touch(0o600)
    (scratch / "munge.key").write_bytes(os.urandom(128))
    ENVIRONMENT["SLURM_CONF"] = str(scratch / "slurm.conf")
    files = [f"--{kind}-file={scratch}/munge.{kind}" for kind in ["key", "pid", "seed", "log"]]
    stack.enter_context(daemon("munged", "-F", "-f", f"--socket={scratch}/munge.sock", *files))
    wait_for((scratch / "munge.sock").exists)
    stack.enter_context(daemon("slurmctld", "-D", "-c"))
    for node in ["n1", "n2"]:
        (scratch / node).mkdir()
        stack.enter_context(daemon("slurmd", "-D", "-N", node))
    query = ["sinfo", "-h", "-o", "%D %t"]
    wait_for(lambda: subprocess.run(query, env=ENVIRONMENT, capture_output=True).stdout == b"2 idle\n")


def slurm(scratch):
    tasks, program = ["srun", "-N2", "-n4", "--mpi=pmix", "-K"], build_mpi_job(scratch)
    with ExitStack() as stack:
        start_slurm(stack, scratch)
        for fault in ["healthy", "segfault", "kill", "exit", "abort", "disk-full"]:
            capture(f"slurm-{fault}", [*tasks, "--label", program, fault])
        capture("slurm-segfault-unlabelled", [*tasks, program, "segfault"])
        capture("slurm-no-program", [*tasks, "/nonexistent/train"])
        for fault in ["exception", "kill", "hang"]:
            nodes = f"--nnodes=2 --nproc-per-node=2 --node-rank=$SLURM_NODEID --master-port={free_port()}"
            script = " ".join([*TORCHRUN, nodes, "--master-addr=127.0.0.1", str(HERE / "faulty.py"), fault])
            capture(f"slurm-torchrun-{fault}", ["srun", "-N2", "--label", "sh", "-c", f"exec {script}"])
        capture("slurm-time-limit", [*tasks, "--time=1", program, "hang"])


if __name__ == "__main__":
    (HERE / "logs").mkdir(exist_ok=True)
    for launcher in sys.argv[1:] or ["torchrun", "mpirun", "slurm"]:
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o755)
            {"torchrun": torchrun, "mpirun": mpirun, "slurm": slurm}[launcher](Path(folder))
