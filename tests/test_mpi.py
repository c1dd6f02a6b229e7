"""Unmodified MPI programs under `keel run`: PMIx, PMI-1, and what is said when a rank fails."""

import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import conda_forge
import pytest
from harness import KEEL_TRAIN, PROGRAMS, ROOT, SCRIPTS, is_alive, kill_tree, parent, wait_until
from mpi import PLAIN, QUICK, assert_whole_world

soak = pytest.mark.soak
THREE = [2, 1, 2]
LINKS = {
    "direct": [],
    "relayed": ["--pmix-direct-conn=off"],
    "ucx": ["--pmix-direct-conn-ucx", "--pmix-net-devices-ucx", "lo", "--pmix-tls-ucx", "tcp"],
}
IN_CI = {("openmpi", "tree", "direct"), ("mpich", "ring", "relayed"), ("pmix", "mixed", "ucx")}


def only_fault(job, kind, ranks):
    (fault,) = job.events("fault")
    assert (fault["kind"], fault["ranks"]) == (kind, ranks), job.report()
    return fault["message"]


def servers_of(job):
    """The pids of the agent's PMIx servers."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        if parent(process.name) == job.process.pid and is_alive(process.name):
            found += [int(process.name)] * (process / "cmdline").read_bytes().startswith(b"keel\0pmi\0")
    return found


def variables_of(job):
    return dict(line.split("=", 1) for line in job.stdout.splitlines() if "=" in line)


@pytest.fixture(scope="session")
def open_mpi_5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openmpi5")
    prefix = conda_forge.installation("TEST_OPEN_MPI_5", "openmpi=5", folder)
    assert "#define OMPI_MAJOR_VERSION 5" in (prefix / "include" / "mpi.h").read_text()
    libraries = f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"
    source = SCRIPTS / "mpi" / "plain_mpi.c"
    subprocess.run(["cc", f"-I{prefix}/include", source, "-o", folder / "plain", *libraries], check=True)
    return [folder / "plain"]


@pytest.fixture
def program(request):
    return PLAIN.get(request.param) or request.getfixturevalue("open_mpi_5")


def programs(*in_ci, others=("openmpi", "mpich", "pmix", "openmpi5")):
    cases = [pytest.param(name, marks=[] if name in in_ci else soak) for name in others]
    return pytest.mark.parametrize("program", cases, indirect=True)


# ---- Whole worlds ----


@programs("openmpi", "mpich", "pmix", "mpi4py", others=[*PLAIN, "openmpi5"])
def test_one_node(run, program, tmp_path):
    (tmp_path / "tmp").mkdir()
    job = run(
        "-n", 3, *program, env=QUICK | {"TMPDIR": tmp_path / "tmp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    )
    assert_whole_world(job, [3])
    assert (job.stderr, list((tmp_path / "tmp").iterdir())) == ("", [])


@pytest.mark.parametrize(
    ("program", "fence", "links"),
    [
        pytest.param(name, fence, links, marks=[] if (name, fence, links) in IN_CI else soak)
        for name in [*PLAIN, "openmpi5"]
        for fence in ("tree", "ring", "mixed")
        for links in LINKS
    ],
    indirect=["program"],
)
def test_three_nodes(cluster, program, fence, links):
    job = cluster(THREE, "--pmix-coll-fence", fence, *LINKS[links], "--", *program, env=QUICK).finish()
    assert_whole_world(job, THREE)
    assert job.stderr == ""


@programs(others=[*PLAIN, "openmpi5"])
def test_three_hosts(cluster, program):
    assert_whole_world(cluster(THREE, *program, namespaces=True).finish(), THREE)


@programs(others=["openmpi", "openmpi5"])
def test_open_mpi_may_fetch_addresses_when_it_needs_them(cluster, program):
    lazy = {"OMPI_MCA_pmix_base_async_modex": 1, "OMPI_MCA_pmix_base_collect_data": 0}
    job = cluster(THREE, "--pmix-debug=1", "--", *program, env=QUICK | lazy).finish()
    assert_whole_world(job, THREE)
    assert "by direct modex" in job.stderr


@programs("mpich", others=["openmpi", "mpich"])
def test_a_script_may_run_one_program_after_another(run, program):
    job = run("-n", 3, "sh", "-c", '"$0" >/dev/null && "$0"', *program, env=QUICK)
    assert_whole_world(job, [3])


@pytest.mark.parametrize(("preload", "is_warm"), [("json", True), ("mpi4py.MPI", False)])
def test_the_warm_spare_forks_ranks_unless_it_has_started_mpi(run, preload, is_warm):
    job = run("-n", 3, "--preload", preload, *PLAIN["mpi4py"], env=QUICK)
    assert_whole_world(job, [3])
    assert ("no warm spare" not in job.stderr) == is_warm


@pytest.mark.parametrize("program", ["openmpi", "mpich"], indirect=True)
@pytest.mark.parametrize("mpi", ["pmix", "pmi2", "none"])
@soak
def test_under_srun(slurm, start, program, mpi):
    job = start("-n", 2, *program, through=slurm.through("srun", f"--mpi={mpi}", "-N3"), env=QUICK)
    assert_whole_world(job.finish(), [2, 2, 2])


@pytest.mark.parametrize("order", ["before", "after"])
@soak
def test_a_program_may_use_both_mpi_and_keel(run, order):
    job = run("-n", 3, PROGRAMS / "with_mpi", order, env=QUICK | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert sorted(job.stdout.splitlines()) == [f"rank {rank} is {rank}, sums 3 3" for rank in range(3)]


def test_a_choice_of_security_for_another_server_is_overridden(run):
    assert_whole_world(run("-n", 2, *PLAIN["pmix"], env={"PMIX_MCA_psec": "none"}), [2])


def test_an_outer_launchers_variables_are_dropped(run):
    outer = "PMI_FD=0", "PMIX_DSTORE_21_BASE_PATH=/none", "SLURM_JOBID=7", "SLURM_NODELIST=a"
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "-n", 1, "env", *outer
    script = '! env | grep -E "^(PMI_FD|PMIX_DSTORE|OMPI_COMM_WORLD)" && exec "$0"'
    job = run("-n", 3, "sh", "-c", script, *PLAIN["openmpi"], through=mpirun, env=QUICK)
    assert_whole_world(job, [3])


@soak
def test_a_rank_may_run_mpirun(run):
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 3
    assert_whole_world(run("-n", 1, *mpirun, *PLAIN["openmpi"], env=QUICK), [3])


# ---- Jobs that use neither protocol ----


def test_no_server_runs_until_a_rank_calls(start, tmp_path):
    job = start(
        "-n",
        3,
        "--pmix-cli-tmp-dir-base",
        tmp_path / "base",
        KEEL_TRAIN,
        ROOT / "README.md",
        "--steps",
        10**6,
    )
    job.wait_event("running")
    assert not servers_of(job) and not (tmp_path / "base").exists()
    assert "libpmix" not in Path(f"/proc/{job.process.pid}/maps").read_text()


def test_serving_can_be_turned_off(run):
    job = run("-n", 2, "--serve-mpi=off", *PLAIN["mpich"])
    assert job.stdout == "rank 0 of 1: sum 0, left 0, 1 here\n" * 2


@soak
def test_mpi_starts_again_in_a_world_of_another_size(cluster):
    flags = "--min-nodes=2", "--replace-timeout=0.1s", "--checkpoint-dir=saved"
    script = "sh", "-c", '"$0" && exec "$@"', *PLAIN["pmix"]
    job = cluster(THREE, *flags, "--", *script, KEEL_TRAIN, ROOT / "README.md", "--steps", 10**6)
    job.next_event("running")
    job.kill(1)
    job.next_event("recovered", strategy="downgrade")
    job.start_again(1)
    job.next_event("recovered", strategy="upgrade", nodes=[0, 2])
    job.wait_output(" of 5: sum 10, ", 10)
    assert job.stdout.count(" of 4: sum 6, ") == 4


def test_a_job_that_has_used_mpi_starts_all_its_ranks_again(start):
    script = '"$0" >/dev/null && exec "$@"'
    job = start("-n", 3, "sh", "-c", script, *PLAIN["pmix"], KEEL_TRAIN, ROOT / "README.md", "--steps", 10**6)
    job.wait_event("running")
    os.kill(job.pids()[1], signal.SIGKILL)
    assert job.wait_event("recovered")["strategy"] == "restart"


# ---- Faults ----


@programs(others=["openmpi", "openmpi5"])
def test_open_mpis_own_message_is_among_the_last_output(run, program):
    job = run("-n", 3, *program, "abort", 1, env=QUICK, status=1)
    assert "  | MPI_ABORT was invoked on rank 1" in job.stderr


@programs("openmpi", "mpich")
def test_an_abort_names_its_rank_and_returns_its_code(run, program):
    job = run("-n", 3, *program, "abort", 1, env=QUICK, status=1)
    assert re.match(r"rank 1 on \S+ called MPI_Abort with code 42", only_fault(job, "exited", [1]))
    assert {"status": 1, "abort_code": 42, "abort_rank": 1}.items() <= job.events()[-1].items()
    assert "  | rank 1 is about to abort" in job.stderr


@programs("pmix")
def test_of_many_aborts_every_node_tells_the_same_one(cluster, program):
    job = cluster([*THREE, 1], *program, "abort", "1,2,3,4", spares=1, env=QUICK).finish(1)
    (rank,) = {agent.events()[-1]["abort_rank"] for agent in job.agents}
    for agent in job.agents:
        only_fault(agent, "exited", [rank])
        assert agent.events()[-1]["abort_code"] == 42


@programs(others=["openmpi", "mpich"])
def test_an_abort_with_code_0_is_a_failure(run, program):
    assert run("-n", 3, *program, "abort0", 2, env=QUICK, status=1).events()[-1]["abort_code"] == 0


@programs("openmpi", others=["openmpi", "mpich", "openmpi5"])
def test_a_killed_rank_is_named_and_nothing_is_left(start, program, tmp_path):
    job = start(
        "-n", 3, "--max-restarts=0", "--pmix-cli-tmp-dir-base", tmp_path, *program, "hang", 2, env=QUICK
    )
    job.wait_output("about to hang")
    files = shared_files(job)
    os.kill(job.pids()[2], signal.SIGKILL)
    assert "SIGKILL" in only_fault(job.finish(1), "killed", [2])
    assert "  | rank 2 is about to hang" in job.stderr
    assert not any(map(is_alive, job.pids().values()))
    assert not any(map(os.path.exists, files)) and not list(tmp_path.glob("keel-mpi-*"))


def shared_files(job):
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in job.pids().values())
    return set(re.findall(r"/dev/shm/\S+$", maps, re.MULTILINE))


@programs("openmpi", others=["openmpi", "openmpi5"])
def test_a_killed_agent_leaves_nothing(start, program, tmp_path):
    job = start("-n", 3, "--pmix-cli-tmp-dir-base", tmp_path, *program, "hang", 2, env=QUICK)
    job.wait_output("about to hang")
    files, (server,) = shared_files(job), servers_of(job)
    assert files and list(tmp_path.glob("keel-mpi-*"))
    job.process.kill()
    wait_until(lambda: not any(map(is_alive, [server, *job.pids().values()])), "end of the job's processes")
    assert not any(map(os.path.exists, files)) and not list(tmp_path.glob("keel-mpi-*"))


@programs(others=["openmpi", "mpich", "openmpi5"])
def test_a_death_on_another_node_blames_no_bystander(cluster, program):
    for agent in cluster(THREE, *program, "die", 3, env=QUICK).finish(1).agents:
        only_fault(agent, "killed", [3])


@programs("openmpi", others=["openmpi", "mpich"])
def test_a_stopped_rank_is_named(run, program):
    job = run(
        "-n", 3, "--stuck-after=0.3s", "--connect-timeout=0.3s", *program, "stop", 1, env=QUICK, status=1
    )
    only_fault(job, "stopped", [1])
    assert "  | rank 1 is about to stop" in job.stderr


def test_so_is_one_that_is_stopped_below_a_script(start):
    script = '"$0" hang 0,1 & echo "pid$RANK=$!"; wait'
    job = start("-n", 2, "--stuck-after=0.3s", "--connect-timeout=0.3s", "sh", "-c", script, *PLAIN["pmix"])
    job.wait_output("about to hang", 2)
    job.wait_output("pid1=")
    pid = int(variables_of(job)["pid1"])
    os.kill(pid, signal.SIGSTOP)
    assert f"(pid {pid})" in only_fault(job.finish(1), "stopped", [1])
    assert not is_alive(pid)


@programs("pmix")
def test_a_rank_that_does_not_finalize_is_named(run, program):
    job = run("-n", 3, *program, "leave", 1, env=QUICK, status=1)
    assert "exited with status 0" in only_fault(job, "exited", [1])
    assert "  | rank 1 is about to leave" in job.stderr


def test_a_rank_that_does_not_finalize_is_named_though_no_one_is_in_a_fence(run):
    script = '[ "$RANK" = 1 ] && exec "$0" leave 1; exec "$0" hang "$RANK"'
    job = run("-n", 3, "sh", "-c", script, *PLAIN["pmix"], status=1)
    assert "without calling MPI_Finalize" in only_fault(job, "exited", [1])


@programs(others=["openmpi", "mpich", "openmpi5"])
def test_a_rank_on_another_node_that_does_not_finalize_is_named(cluster, program):
    for agent in cluster(THREE, *program, "leave", 2, env=QUICK).finish(1).agents:
        only_fault(agent, "exited", [2])


def test_an_abort_after_a_rank_has_gone_is_a_consequence(cluster):
    gone = '"$0" leave 1; touch gone'
    script = f'if [ "$RANK" = 1 ]; then {gone}; else until [ -e gone ]; do sleep 0.02; done; "$0" abort 0; fi'
    job = cluster([1, 1], "--", "sh", "-c", script, *PLAIN["pmix"]).finish(1)
    assert "without calling MPI_Finalize" in only_fault(job[0], "exited", [1])
    assert "abort_code" not in job[0].events()[-1]


def test_ranks_may_all_forget_to_finalize(run):
    assert not run("-n", 3, *PLAIN["pmix"], "leave", "0,1,2").events("fault")


@programs("mpich")
def test_a_rank_that_never_starts_mpi_is_named(cluster, program):
    """It is alone on its node, where nothing has called for a server."""
    for agent in cluster(THREE, *program, "shirk", 2, env=QUICK).finish(1).agents:
        assert "without calling MPI_Init" in only_fault(agent, "exited", [2])


@programs("pmix")
def test_a_restart_has_a_fresh_namespace(cluster, program):
    job = cluster(THREE, "--max-restarts=1", "--", *program, "abort", 3, env=QUICK).finish()
    assert_whole_world(job, THREE)
    only_fault(job[0], "exited", [3])
    assert "abort_code" not in job[0].events()[-1]
    if program == PLAIN["pmix"]:
        assert len(set(re.findall(r"is in (\S+),", job.stdout))) == 2


@programs(others=["pmix", "mpich", "openmpi"])
def test_the_wait_for_a_lost_node_is_no_timeout(cluster, program):
    job = cluster(THREE, "--max-restarts=1", "--pmix-timeout=3s", "--", *program, "hang", 2, env=QUICK)
    job.wait_output("about to hang")
    job.kill(1)
    job.next_event("fault", kind="node")
    time.sleep(4)
    job.start_again(1)
    assert_whole_world(job.finish(), THREE)


def test_a_lost_server_ends_the_job(start, tmp_path):
    job = start("-n", 2, "--pmix-cli-tmp-dir-base", tmp_path, *PLAIN["pmix"], "hang", "0,1")
    job.wait_output("about to hang", 2)
    os.kill(*servers_of(job), signal.SIGKILL)
    assert "the server was killed by SIGKILL" in only_fault(job.finish(1), "link", [])
    assert not list(tmp_path.glob("keel-mpi-*"))


def test_a_stopped_server_is_woken(start):
    script = '[ "$RANK" = 0 ] || until [ -e stopped ]; do sleep 0.01; done; exec "$0"'
    job = start("-n", 2, "sh", "-c", script, *PLAIN["pmix"])
    os.kill(*job.wait_for(lambda: servers_of(job), "a server"), signal.SIGSTOP)
    (job.folder / "stopped").touch()
    assert "the PMIx server is stopped" in job.finish().stderr


def test_without_libpmix_only_pmix_programs_fail(run, tmp_path):
    (tmp_path / "libpmix.so.2").touch()
    broken = "--pmix-env", f"LD_LIBRARY_PATH={tmp_path}", "env", "-u", "LD_LIBRARY_PATH"
    job = run("-n", 2, *broken, *PLAIN["pmix"], status=1)
    assert "libpmix2" in only_fault(job, "link", []) and job.stdout == ""
    assert_whole_world(run("-n", 2, *broken, *PLAIN["mpich"]), [2])


def test_callers_that_are_no_ranks_are_turned_away(start, tmp_path):
    script = 'echo "port=${PMI_PORT#*:}"; until [ -e "$1" ]; do sleep 0.02; done; exec "$0"'
    job = start("-n", 2, "sh", "-c", script, *PLAIN["pmix"], tmp_path / "go")
    job.wait_output("port=")
    nameless = b"\xff" * 8 + (8).to_bytes(8, sys.byteorder) + b"native\0\0"
    for words in b"cmd=initack pmiid=0\n", b"cmd=abort exitcode=1\n", b"c" * 5000, b"\xff" * 16, nameless:
        with socket.create_connection(("127.0.0.1", int(variables_of(job)["port"])), timeout=60) as caller:
            caller.sendall(words)
            with contextlib.suppress(ConnectionResetError):
                assert caller.recv(1) == b""
    (tmp_path / "go").touch()
    assert_whole_world(job.finish(), [2])


def test_silent_callers_do_not_use_up_the_servers_descriptors(start, tmp_path):
    script = 'echo "port=${PMI_PORT#*:}"; until [ -e "$1" ]; do sleep 0.02; done; exec "$0"'
    job = start("-n", 2, "sh", "-c", script, *PLAIN["pmix"], tmp_path / "go")
    job.wait_output("port=")
    address = "127.0.0.1", int(variables_of(job)["port"])
    with contextlib.ExitStack() as callers:
        first = callers.enter_context(socket.create_connection(address, timeout=60))
        resource.prlimit(
            *job.wait_for(lambda: servers_of(job), "a server"), resource.RLIMIT_NOFILE, (400, 400)
        )
        for _ in range(500):
            callers.enter_context(socket.create_connection(address, timeout=60))
        assert first.recv(1) == b""
        (tmp_path / "go").touch()
        assert_whole_world(job.finish(), [2])


# ---- The keys of mpi.conf ----


@pytest.fixture
def conf(tmp_path):
    def write(text):
        (tmp_path / "mpi.conf").write_text(text)
        return "--mpi-conf", tmp_path / "mpi.conf"

    return write


@programs("pmix")
def test_timeout_names_the_ranks_that_never_came(cluster, conf, program):
    job = cluster(THREE, *conf("PMIxTimeout=3\n"), "--", *program, "dawdle", "1,2", env=QUICK).finish(1)
    for agent in job.agents:
        assert "the PMIxTimeout is 3" in only_fault(agent, "absent", [1, 2])


def test_timeout_ends_a_later_fence_among_some_local_ranks(start, conf):
    job = start("-n", 4, *conf("PMIxTimeout=2\n"), *PLAIN["pmix"], "miss", 3).finish(1)
    assert "in which rank 1 has waited" in only_fault(job, "absent", [3])
    assert re.findall(r"rank (\d): fence: (.*)", job.stdout) == [("1", "TIMEOUT")]


def test_timeout_ends_a_wait_for_data(cluster, conf):
    job = cluster([1, 1], *conf("PMIxTimeout=1\n"), "--", *PLAIN["pmix"], "pry", 0).finish(1)
    assert "rank 0: never put: " in job.stdout
    assert re.search(r"rank 1 on \S+ has not committed its data within the PMIxTimeout", job.stderr)


def test_a_late_rank_is_suspected_long_before_the_timeout(start):
    job = start("-n", 2, "--suspect-after=0.2s", *PLAIN["pmix"], "dawdle", 0)
    suspect = job.wait_event("suspect")
    assert (suspect["kind"], suspect["ranks"]) == ("absent", [0]) and "--serve-mpi=off" in suspect["message"]
    assert not job.events("fault")


def test_a_long_wait_in_a_later_fence_is_told_and_blames_nobody(start):
    job = start("-n", 4, "--suspect-after=0.2s", *PLAIN["pmix"], "miss", 3)
    told = r"rank 3 on \S+ has not entered the fence .*; if rank 1 has come early, after an error"
    job.wait_for(lambda: re.search(told, job.stderr), "a word on the wait")
    assert not job.events("fault")


def test_tmp_dir_base_holds_the_ranks_files(start, conf, tmp_path):
    base = tmp_path / "made" / "on demand"
    job = start("-n", 1, *conf(f'PMIxCliTmpDirBase="{base}"\n'), *PLAIN["pmix"], "hang", 0)
    job.wait_output("about to hang")
    (folder,) = base.iterdir()
    assert f"with files in {folder}\n" in job.stdout and folder.stat().st_mode & 0o777 == 0o700
    job.process.terminate()
    job.finish(1)
    assert not folder.exists()


def test_a_folder_is_removed_by_the_next_job_only_if_its_server_is_gone(start, run, tmp_path):
    flags = "-n", 1, "--pmix-cli-tmp-dir-base", tmp_path, *PLAIN["pmix"]
    killed, alive = start(*flags, "hang", 0), start(*flags, "hang", 0)
    for job in killed, alive:
        job.wait_output("about to hang")
    kill_tree(killed.process.pid)
    for folder in tmp_path.glob("keel-mpi-*"):
        os.utime(folder, (0, 0))
    run(*flags)
    (folder,) = tmp_path.glob("keel-mpi-*")
    assert str(folder) in alive.stdout


def test_an_unusable_tmp_dir_base_is_named(run, conf):
    job = run("-n", 2, *conf("PMIxCliTmpDirBase=/dev/null/base\n"), *PLAIN["pmix"], status=1)
    assert re.search("/dev/null/base.*Not a directory.*PMIxCliTmpDirBase", only_fault(job, "link", []))


def test_env_overrides_what_is_inherited_but_not_a_ranks_identity(run, conf):
    flags = conf("PMIxEnv=A=0;B=x=y;;junk;EMPTY=;A=1;PMIX_RANK=9;OMPI_MCA_ess_base_stream_buffering=0\n")
    job = run("-n", 1, *flags, "env", env={"A": "inherited"})
    wanted = {"A": "1", "B": "x=y", "EMPTY": "", "PMIX_RANK": "0", "OMPI_MCA_ess_base_stream_buffering": "0"}
    assert wanted.items() <= variables_of(job).items()
    assert "junk" not in job.stdout.split() and job.stdout.count("\nA=") == 1


def test_a_running_job_takes_a_new_timeout_and_its_restart_a_new_env(start, conf, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, sys\nprint('AGE', os.environ['AGE'])\nos.execv(sys.argv[1], sys.argv[1:])\n"
    )
    flags = *conf("PMIxEnv=AGE=old\n"), "--max-restarts=1", "--preload=json"
    job = start("-n", 2, *flags, sys.executable, script, *PLAIN["pmix"], "dawdle", 1)
    job.wait_output("rank 0 is in")
    job.wait_output("about to dawdle")
    conf("PMIxEnv=AGE=new\nPMIxTimeout=3\n")
    job.process.send_signal(signal.SIGHUP)
    only_fault(job.finish(), "absent", [1])
    assert re.findall(r"AGE (\w+)", job.stdout) == ["old", "old", "new", "new"]


def test_debug_tells_what_the_server_does(run, conf):
    job = run("-n", 2, *conf("PMIxDebug=1\n"), *PLAIN["pmix"])
    for step in "has connected with PMIx", "waits in a fence", "has finalized":
        assert f"keel: PMIx on node 0: rank 1 {step}\n" in job.stderr
