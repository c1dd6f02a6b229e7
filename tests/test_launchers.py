"""Keel programs under torchrun, mpirun and srun, and started by hand: they bring their own agent."""

import contextlib
import os
import secrets
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import or_skip
from harness import (
    DEADLINE,
    KEEL,
    KEEL_TRAIN,
    PROGRAMS,
    ROOT,
    SCRIPTS,
    Job,
    clean_environment,
    is_alive,
    kill_tree,
    run_for_module,
    wait_until,
)
from hosts import Network, find_program, free_ports
from launcher import ENDLESS, lines, messages, write
from results import faults, results, starts, strategies

RANKS, STEPS = 3, 8
FAULTY = PROGRAMS / "faulty", STEPS
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
ONE_NODE = *TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"
DDP = ROOT / "examples" / "ddp.py"
MPIRUN = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "odls_base_sigkill_timeout", 0


def with_rank(variable):
    """`faulty` takes its rank from RANK, as many scripts do."""
    return "sh", "-c", f'RANK=${variable} exec "$@"', "sh"


class Launched(Job):
    """Any command. All its agents write to one file of events, and all that it starts carries a mark."""

    def __init__(self, folder, command, env):
        self.folder, self.mark = folder, secrets.token_hex(16)
        folder.mkdir()
        env = clean_environment({"KEEL_EVENTS": "events.jsonl", "KEEL_TOKEN": self.mark} | env)
        with open(folder / "stdout", "ab") as out, open(folder / "stderr", "ab") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen([str(word) for word in command], cwd=folder, env=env, **streams)

    def processes(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes() and is_alive(folder.name):
                    found.append(int(folder.name))
        return found

    def end(self):
        """The launcher's status, once nothing is left of the job."""
        wait_until(lambda: self.process.poll() is not None, "end of the launcher", self.report)
        wait_until(lambda: not self.processes(), "end of the job's processes", self.report)
        assert "Sanitizer" not in self.stderr and "runtime error:" not in self.stderr, self.report()
        return self.process.returncode

    def finish(self, nodes=1):
        assert self.end() == 0, self.report()
        assert [event["status"] for event in self.events("finished")] == [0] * nodes, self.report()
        return self

    def fail(self):
        assert self.end() != 0, self.report()
        return self

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        super().close()


@pytest.fixture
def launch(tmp_path):
    jobs = []

    def launch_job(*command, **env):
        jobs.append(Launched(tmp_path / f"launched{len(jobs)}", command, env))
        return jobs[-1]

    yield launch_job
    for job in jobs:
        job.close()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What `keel run` gives."""
    return results(run_for_module(tmp_path_factory, "-n", RANKS, *FAULTY), RANKS)


@pytest.fixture
def port():
    with free_ports(2) as first:
        yield first


@pytest.fixture
def by_hand(launch, port):
    """Run a script in which `rank N WORDS...` is one process of `faulty`. Its status is its last job's."""

    def launch_script(script, **env):
        rank = f'rank() {{ RANK=$1 LOCAL_RANK=$1 {shlex.join(map(str, FAULTY))} "${{@:2}}"; }}\n'
        variables = {"WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return launch("bash", "-c", f"{rank}{script}\nstatus=$?; wait; exit $status", **variables | env)

    return launch_script


@pytest.fixture
def node_by_hand(launch, port):
    """Start some ranks of `faulty` as one node, in a launch of its own."""
    token = secrets.token_hex(16)

    def launch_node(node, ranks, nodes, world):
        program = shlex.join(map(str, (FAULTY[0], ENDLESS)))
        script = f"export MARK=$KEEL_TOKEN KEEL_TOKEN={token}\n"
        script += "".join(f"RANK={rank} LOCAL_RANK={i} {program} &\n" for i, rank in enumerate(ranks))
        place = {"GROUP_RANK": node, "GROUP_WORLD_SIZE": nodes, "LOCAL_WORLD_SIZE": len(ranks)}
        meeting = {"WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return launch("bash", "-c", f"{script}wait", KEEL_LOG_DIR="../logs", **place | meeting)

    return launch_node


@pytest.fixture
def mpirun():
    with or_skip():
        find_program(MPIRUN[0])
    return MPIRUN


@pytest.fixture
def mpirun_on_two_hosts(mpirun, tmp_path):
    """Ranks 0 and 1 are on node1, and rank 2 is with mpirun on node0."""
    with contextlib.ExitStack() as stack:
        with or_skip():
            first, second = stack.enter_context(Network(tmp_path, 2)).hosts
        enter = shlex.join(second.enter_from_peer)
        ssh = write(tmp_path / "enter", f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
        ssh.chmod(0o755)
        ranks = write(tmp_path / "hosts.txt", "node1\nnode1\nnode0\n")
        options = "--mca", "plm_rsh_agent", ssh, "--mca", "btl", "self,tcp", "--mca", "pml", "ob1"
        mapping = "-n", RANKS, "--bind-to", "none", "--mca", "rmaps", "seq", "--hostfile", ranks
        leaky = "-x", "ASAN_OPTIONS=detect_leaks=0"  # PMIx and Open MPI keep memory to the end.
        yield *first.enter, *mpirun, *options, *mapping, *leaky


def errors(job):
    """What ranks of `faulty` were told of the job's end."""
    return [line for line in job.stdout.splitlines() if "the job is being ended" in line]


# ---- By hand ----


def test_a_rank_that_is_started_again_by_hand_is_a_replacement(by_hand, unbroken):
    job = by_hand("rank 0 & rank 2 & rank 1 1:update:3:kill || rank 1").finish()
    assert results(job, RANKS) == unbroken
    assert (faults(job), strategies(job), starts(job)) == ([("killed", [1])], ["replace"], [1, 2, 1])
    assert job.events("fault")[0]["message"].endswith("was killed by SIGKILL in step 3")
    assert job.events("fault")[0]["message"] in messages(job)


def test_survivors_learn_the_culprit_if_nobody_comes_back(by_hand):
    job = by_hand("rank 1 1:update:3:fail & rank 2 & rank 0", KEEL_REPLACE_TIMEOUT="50ms").fail()
    assert faults(job) == [("exited", [1])]
    fault = job.events("fault")[0]["message"]
    assert fault.endswith("exited with status 3 in step 3")
    assert [error.endswith(fault) for error in errors(job)] == [True, True], job.report()
    assert "rank 1 has not been started again within the KEEL_REPLACE_TIMEOUT" in messages(job)[-1]
    assert job.events()[-1]["status"] == 75


def test_a_rank_that_never_comes_is_named(by_hand):
    job = by_hand("rank 0", KEEL_JOIN_TIMEOUT="50ms", WORLD_SIZE=2).fail()
    assert "rank 1 has not joined within the KEEL_JOIN_TIMEOUT" in job.stdout


def test_an_agent_does_not_outlive_all_ranks_that_were_started_by_hand(by_hand):
    job = by_hand("for r in 0 1 2; do rank $r '*:update:3:hang' & done; wait")
    job.wait_output("hang at", RANKS)
    for pid in job.pids().values():
        os.kill(pid, signal.SIGKILL)
    job.end()
    assert len(faults(job)) == 1 and "none of this node's ranks is left" in messages(job)[-1]


@pytest.mark.parametrize("act", ["barrier", "poll"])
def test_survivors_do_not_outlive_their_agent(by_hand, act):
    job = by_hand(f"rank 1 1:collective:3:wait & rank 2 2:collective:3:{act} & rank 0 0:collective:3:{act}")
    job.wait_output("at collective", RANKS)
    [agent] = [pid for pid in job.processes() if Path(f"/proc/{pid}/exe").resolve() == KEEL]
    os.kill(agent, signal.SIGKILL)
    job.wait_output("its agent is gone", 2)
    (job.folder / "go").touch()
    job.fail()


def test_a_node_that_comes_back_with_fewer_ranks_ends_the_job(node_by_hand):
    first, second = node_by_hand(0, [0], 2, 3), node_by_hand(1, [1, 2], 2, 3)
    first.wait_event("running")
    kill_tree(*second.processes())
    first.wait_event("fault")
    node_by_hand(1, [1], 2, 3).end()
    first.end()
    assert "this node's launcher has started 1 of its ranks, but the job has 2 in its place" in first.stderr
    assert first.events("checkpoint")


@pytest.mark.heavy
def test_lost_nodes_get_their_own_ranks_in_whatever_order_they_come_back(node_by_hand):
    nodes = [node_by_hand(node, [node], 4, 4) for node in range(4)]
    nodes[0].wait_event("running")
    kill_tree(*nodes[1].processes(), *nodes[3].processes())
    nodes[0].wait_event("fault", 2)
    node_by_hand(3, [3], 4, 4)
    nodes[0].wait_for(lambda: "takes over" in nodes[0].stderr, "a node's return")
    assert "takes over rank 3" in nodes[0].stderr
    node_by_hand(1, [1], 4, 4)
    assert nodes[0].wait_event("recovered")["exact"]


def test_a_rank_has_one_process(by_hand, unbroken):
    twin = "until [ -e struck-0-1-0 ]; do sleep 0.01; done; rank 1; touch go"
    job = by_hand(f"rank 0 & rank 2 & rank 1 1:update:3:wait & {twin}").finish()
    assert "has joined as rank 1 already" in job.stdout and results(job, RANKS) == unbroken


def test_programs_that_follow_each_other_are_jobs_of_their_own(by_hand):
    job = by_hand("for r in 0 1 2; do (rank $r && rank $r && rank $r) & done").finish(nodes=3)
    assert job.stdout.count(f"step {STEPS} state") == 3 * RANKS and not faults(job)
    assert len({event["job"] for event in job.events()}) == 3


@pytest.mark.parametrize(
    "variables, said",
    [
        ({"RANK": ""}, "RANK is not set; set it, or use `keel run`"),
        ({"RANK": 3}, 'RANK is "3", but must be a whole number from 0 to 2'),
        ({"MASTER_ADDR": ""}, "set MASTER_ADDR"),
        ({"MASTER_PORT": ""}, "MASTER_PORT is not set"),
        ({"LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 0}, "set GROUP_RANK and GROUP_WORLD_SIZE"),
        ({"KEEL_NODE_TIMEOUT": "soon"}, "KEEL_NODE_TIMEOUT"),
        ({"KEEL_EVENTS": "missing/events"}, "cannot write events to missing/events"),
        ({"PMI_RANK": 0, "PMI_SIZE": 3, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1, "MASTER_ADDR": ""},
         "the job has 3 nodes: set MASTER_ADDR"),
    ],
)  # fmt: skip
def test_bad_variables_are_named(launch, port, variables, said):
    good = {"RANK": 0, "WORLD_SIZE": RANKS, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    job = launch(*FAULTY, **good | variables).fail()
    assert said in job.stdout + job.stderr and "step" not in job.stdout


# ---- torchrun ----


@pytest.mark.torch
def test_torchruns_restarts_go_on_from_the_snapshot(launch, unbroken):
    """Its last fault comes after the loop, where the agent itself wants all ranks started again."""
    flags = "--max-restarts=2", "--no-python"
    job = launch(*ONE_NODE, *flags, *FAULTY, "1:update:3:kill", "2:epilogue:*:abort").finish()
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [1]), ("killed", [2])]
    assert starts(job) == [3] * RANKS and strategies(job) == ["restart"] * 2
    assert [(event["step"], event["steps_repeated"]) for event in job.events("recovered")] == [(3, 1), (7, 1)]


@pytest.mark.torch
@pytest.mark.parametrize("end", ["fault", pytest.param("preemption", marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    "program",
    [
        ("--no-python", KEEL_TRAIN, ROOT / "LICENSE", "--steps"),
        pytest.param((SCRIPTS / "ddp_training.py", "keel"), marks=pytest.mark.soak),
    ],
    ids=["keel-train", "ddp"],
)
def test_torchrun_ends_once_the_checkpoint_is_whole_and_resumes_from_it(launch, tmp_path, program, end):
    saved = tmp_path / "saved"
    job = launch(*ONE_NODE, *program, ENDLESS, KEEL_CHECKPOINT_DIR=saved)
    job.wait_event("running")
    os.kill(*((job.pids()[1], signal.SIGKILL) if end == "fault" else (job.process.pid, signal.SIGTERM)))
    job.process.wait(DEADLINE)
    [event] = job.events("checkpoint")
    assert job.fail().events()[-1]["status"] == 75
    command = *ONE_NODE, *program, event["step"] + 3
    resumed = launch(*command, KEEL_CHECKPOINT_DIR=saved).finish()
    assert resumed.events("loaded") and results(resumed, RANKS) == results(launch(*command).finish(), RANKS)


@pytest.mark.torch
def test_a_pytorch_script_runs_under_torchrun(launch):
    job = launch(*ONE_NODE, DDP, "--steps", 5).finish()
    assert len({line.split()[-1] for line in results(job, RANKS).values()}) == 1
    assert job.events("running") and not faults(job)


@pytest.mark.soak
@pytest.mark.torch
def test_a_pytorch_script_survives_under_torchrun(launch, run):
    job = launch(*ONE_NODE, "--max-restarts=1", DDP)
    job.wait_event("running")
    os.kill(job.pids()[0], signal.SIGKILL)
    assert results(job.finish(), RANKS) == results(run("-n", RANKS, "--python", sys.executable, DDP), RANKS)
    assert (faults(job), strategies(job)) == ([("killed", [0])], ["restart"])


@pytest.mark.soak
def test_survivors_are_ended_if_torchrun_is_gone(launch):
    job = launch(*ONE_NODE, "--max-restarts=1", "--no-python", *FAULTY, "1:update:3:hang")
    job.wait_output("hang at")
    job.process.kill()
    os.kill(job.pids()[1], signal.SIGKILL)
    assert faults(job.fail()) == [("killed", [1])] and len(errors(job)) == 2
    assert "nothing is left that could start rank 1 again" in messages(job)[-1]


@pytest.mark.soak
def test_torchruns_of_several_nodes_restart_together(launch, port, unbroken):
    """The one whose rank did not fail kills its ranks too, and the master's port may move."""
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"
    flags = "--nnodes=3", "--max-restarts=1", *meeting, "--no-python"
    torchrun = shlex.join(map(str, (*TORCHRUN, *flags, *FAULTY, "1:update:3:kill")))
    job = launch("bash", "-c", f"{torchrun} & {torchrun} & {torchrun} && wait").finish(nodes=3)
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [1])] * 3 and strategies(job) == ["restart"] * 3


# ---- mpirun ----


def test_two_jobs_of_mpirun_share_a_host(launch, mpirun, unbroken):
    stale = {"RANK": 5, "WORLD_SIZE": 8, "TORCHELASTIC_RUN_ID": "outer"}
    command = *mpirun, "-n", RANKS, *with_rank("OMPI_COMM_WORLD_RANK"), *FAULTY
    first = launch(*command, "0:update:3:wait")
    first.wait_output("wait at")
    second = launch(*command, **stale).finish()
    (first.folder / "go").touch()
    assert results(first.finish(), RANKS) == results(second, RANKS) == unbroken


def test_mpirun_ends_after_a_fault_that_names_the_culprit_alone(launch, mpirun):
    job = launch(*mpirun, "-n", RANKS, *with_rank("OMPI_COMM_WORLD_RANK"), *FAULTY, "0:update:3:kill").fail()
    assert faults(job) == [("killed", [0])] and job.events()[-1]["status"] == 75
    assert job.events("fault")[0]["message"] in messages(job)


def test_mpirun_on_two_hosts_needs_no_address(launch, mpirun_on_two_hosts, unbroken):
    job = launch(*mpirun_on_two_hosts, *FAULTY).finish(nodes=2)
    assert results(job, RANKS) == unbroken
    hosts = {event["rank"]: event["host"] for event in job.events("started")}
    assert hosts == {0: "node1", 1: "node1", 2: "node0"}


def test_mpirun_with_scattered_ranks_is_refused(launch, mpirun_on_two_hosts, tmp_path):
    write(tmp_path / "hosts.txt", "node1\nnode0\nnode1\n")
    assert "give mpirun --rank-by slot" in launch(*mpirun_on_two_hosts, *FAULTY).fail().stdout


@pytest.mark.parametrize("order", ["before", "after"])
def test_mpi_works_beside_keel(launch, mpirun_on_two_hosts, order):
    job = launch(*mpirun_on_two_hosts, PROGRAMS / "with_mpi", order).finish(nodes=2)
    assert lines(job.stdout) == [f"rank {rank} is {rank}, sums 3 3" for rank in range(RANKS)]


# ---- Slurm ----


def test_srun_with_unequal_nodes(launch, slurm, unbroken):
    job = launch(*slurm.through("srun", "--mpi=pmix", "-N2", "-n3"), *FAULTY).finish(nodes=2)
    assert results(job, RANKS) == unbroken
    assert len({event["host"] for event in job.events("started")}) == 2


def test_srun_ends_on_all_nodes_after_a_fault(launch, slurm):
    srun = slurm.through("srun", "--mpi=none", "--kill-on-bad-exit=0", "-N3")
    job = launch(*srun, *with_rank("SLURM_PROCID"), *FAULTY, "1:update:3:kill").fail()
    assert faults(job) == [("killed", [1])] * 3
    assert [error.endswith("killed by SIGKILL in step 3") for error in errors(job)] == [True] * 2, (
        job.report()
    )


def test_ranks_under_srun_outlast_scancel_until_they_are_saved(launch, slurm, unbroken, tmp_path):
    command = *slurm.through("srun", "-N2", "-n3"), *with_rank("SLURM_PROCID"), *FAULTY
    job = launch(*command, "0:step:4:wait", KEEL_CHECKPOINT_DIR=tmp_path / "saved")
    job.wait_output("wait at")
    slurm.ask("scancel", "--signal=TERM", slurm.ask("squeue", "-h", "-o", "%i"))
    assert [event["status"] for event in job.fail().events("finished")] == [75, 75], job.report()
    resumed = launch(*command, KEEL_CHECKPOINT_DIR=tmp_path / "saved").finish(nodes=2)
    assert resumed.events("loaded")[0]["step"] == 4 and results(resumed, RANKS) == unbroken


def test_a_wrapper_under_srun_may_start_its_rank_again(launch, slurm, unbroken):
    again = "sh", "-c", 'export RANK=$SLURM_PROCID; "$@" || "$@"', "sh"
    job = launch(*slurm.through("srun", "-N2", "-n3"), *again, *FAULTY, "2:update:3:kill").finish(nodes=2)
    assert results(job, RANKS) == unbroken and strategies(job) == ["replace"] * 2


def test_a_cyclic_distribution_is_refused(launch, slurm):
    job = launch(*slurm.through("srun", "-N2", "-n4", "--ntasks-per-node=2", "-m", "cyclic"), *FAULTY).fail()
    assert job.stdout.count("give srun --distribution=block") == 4


def test_a_batch_script_is_a_job_of_one(launch, slurm):
    """Also one that was submitted from inside a step, whose variables it inherits."""
    flags = "-N2", "-n3", "--output=stdout", "--quiet", "--wrap", shlex.join(map(str, FAULTY))
    job = launch(*slurm.through("sbatch", *flags), SLURM_STEP_ID=0, SLURM_STEP_NUM_TASKS=3)
    wait_until(lambda: "rank 0 step" in job.stdout, "end of the script", job.report)
    assert job.end() == 0 and not job.events()


@pytest.mark.soak
@pytest.mark.torch
def test_torchrun_inside_srun(launch, slurm, unbroken):
    flags = "--nnodes=2 --node-rank=$SLURM_NODEID --nproc-per-node=$((SLURM_NODEID + 1)) --master-addr=node0"
    torchrun = "sh", "-c", f'exec {shlex.join(TORCHRUN)} {flags} --no-python "$@"', "sh"
    job = launch(*slurm.through("srun", "--nodelist=node0,node1", "-N2"), *torchrun, *FAULTY).finish(nodes=2)
    assert results(job, RANKS) == unbroken
