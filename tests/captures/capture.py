"""Inject real faults into jobs on this machine, and keep what they print in logs/.

    PYTHONPATH=tests .venv/bin/python tests/captures/capture.py [torchrun] [mpirun] [slurm]

Needs PyTorch and Open MPI and, for Slurm, root and Debian's slurmctld, slurmd, slurm-client and munge.
Everything listens on loopback. test_diagnose_captures.py has the verdict that each log must give.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from hosts import LOOPBACK
from slurm import Slurm

HERE = Path(__file__).resolve().parent
HOST = LOOPBACK.name
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl": "self,tcp"}
ENVIRONMENT |= {"OMPI_MCA_btl_tcp_if_include": "lo", "OMPI_MCA_oob_tcp_if_include": "lo"}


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


def slurm(scratch):
    tasks, program = ["srun", "-N2", "-n4", "--mpi=pmix", "-K"], build_mpi_job(scratch)
    with Slurm(scratch, {"n1": LOOPBACK, "n2": LOOPBACK}) as running:
        ENVIRONMENT.update(running.variables)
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
