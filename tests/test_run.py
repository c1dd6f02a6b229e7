"""`keel run` as a launcher: what ranks are given, events, the log, and starts that are refused."""

import os
import re
import resource
import socket
import subprocess
import time

import pytest
from harness import BUILD, KEEL, KEEL_TRAIN, clean_environment
from launcher import ENDLESS, PYTHON, TRAIN, job_id, kept, lines, only_message, shell, write

SHOW_ARGUMENTS = "import sys; print(__name__, sys.argv[1:])"


def environments(run, *flags, ranks, **options):
    job = run("-n", ranks, *flags, *shell("env -0 > env.$RANK"), **options)
    texts = [(job.folder / f"env.{rank}").read_text(errors="replace") for rank in range(ranks)]
    return job, [dict(entry.split("=", 1) for entry in text.split("\0")[:-1]) for text in texts]


def test_ranks_get_torchruns_variables(run):
    job, found = environments(run, ranks=3, env={"RANK": 7, "WORLD_SIZE": 9, "MINE": "a=b"})
    for rank, variables in enumerate(found):
        expected = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        expected |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "3")
        expected |= dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), "0")
        expected |= dict.fromkeys(("GROUP_WORLD_SIZE", "OMP_NUM_THREADS"), "1")
        expected |= dict.fromkeys(("KEEL_JOB_ID", "TORCHELASTIC_RUN_ID"), job_id(job))
        expected |= {"ROLE_NAME": "default", "MASTER_ADDR": "127.0.0.1", "MINE": "a=b"}
        assert {name: variables.get(name) for name in expected} == expected
    [port] = {variables["MASTER_PORT"] for variables in found}
    assert 1024 <= int(port) < 65536


def test_torchruns_flags_set_the_variables(run):
    flags = "--standalone --nnodes=1 --master_addr=localhost --master-port 23456 --role=w --rdzv_id=r7"
    _, found = environments(run, *flags.split(), "--max_restarts=4", ranks=2, env={"OMP_NUM_THREADS": 3})
    names = "MASTER_ADDR MASTER_PORT ROLE_NAME TORCHELASTIC_RUN_ID TORCHELASTIC_MAX_RESTARTS OMP_NUM_THREADS"
    assert [found[1][name] for name in names.split()] == ["localhost", "23456", "w", "r7", "4", "3"]


def test_a_lone_rank_keeps_all_its_threads(run):
    assert "OMP_NUM_THREADS" not in environments(run, ranks=1)[1][0]


def test_a_script_gets_the_words_after_it(run, tmp_path):
    words = ["-n", "5", "--help", "two words", "", "--", "-m"]
    job = run("--nproc_per_node=2", *PYTHON, write(tmp_path / "train.py", SHOW_ARGUMENTS), *words)
    assert job.stdout == f"__main__ {words}\n" * 2


def test_a_module_is_run_like_python_m(run, tmp_path):
    write(tmp_path / "tool" / "__main__.py", SHOW_ARGUMENTS)
    job = run(*PYTHON, "-m", "tool", "-m", "x", env={"PYTHONPATH": tmp_path})
    assert job.stdout == "__main__ ['-m', 'x']\n"


def test_no_python_executes_the_file_itself(run, tmp_path):
    script = write(tmp_path / "really_shell.py", "#!/bin/sh\necho shell $1\n")
    script.chmod(0o755)
    assert run("--no-python", script, "x").stdout == "shell x\n"


def test_a_rank_inherits_nothing_of_the_agents(run):
    """No descriptor, no blocked or ignored signal, and not the raised limit on files."""
    # Only signals 1 to 28: glibc keeps 32 and 33 for itself, and sets them as it likes.
    masks = r"sed -En 's/^(Sig(Blk|Ign):).*(.{7})$/\1\3/p' /proc/self/status"
    look = shell(f"ls /proc/$$/fd; {masks}; ulimit -Sn")
    lowered = {"preexec_fn": limit("NOFILE", 500, soft=True)}
    alone = subprocess.run(look, capture_output=True, text=True, **lowered).stdout
    assert run(*look, **lowered).stdout == alone


def test_events_of_a_job_that_recovers(start):
    began = time.time()
    job = start("-n", 2, *TRAIN, ENDLESS)
    job.wait_event("running")
    victim = job.pids()[1]
    os.kill(victim, 9)
    job.wait_event("recovered")
    job.process.terminate()
    events = job.finish(75).events()
    assert kept(job, "events.jsonl").read_text() == (job.folder / "events.jsonl").read_text()
    times = [event.pop("time") for event in events]
    assert began <= times[0] and times == sorted(times) and times[-1] <= time.time()
    assert {(event.pop("version"), event.pop("job")) for event in events} == {(1, job_id(job))}
    names = [event.pop("event") for event in events]
    assert names == [
        "started",
        "started",
        "running",
        "fault",
        "started",
        "recovered",
        "checkpoint",
        "finished",
    ]
    _, started, running, fault, _, recovered, _, finished = events
    host = socket.gethostname()
    assert (started, running, finished) == (
        {"rank": 1, "pid": victim, "host": host, "node": 0},
        {"step": 0},
        {"status": 75},
    )
    assert fault.pop("message").startswith(f"rank 1 (pid {victim}) on {host} was killed by SIGKILL")
    assert fault == {"kind": "killed", "ranks": [1], "hosts": [host]}
    kinds = {
        "strategy": str,
        "step": int,
        "seconds": float,
        "exact": bool,
        "steps_repeated": int,
        "phases": dict,
    }
    assert {name: type(value) for name, value in recovered.items()} == kinds


def test_two_jobs_share_a_log_directory(start, tmp_path):
    rank = shell(f"echo $0 $RANK; await {tmp_path}/go")
    jobs = {name: start("-n", 2, "--log-dir", tmp_path / "both", *rank, name) for name in ("a", "b")}
    for name, job in jobs.items():
        job.wait_output(name, 2)
    (tmp_path / "go").touch()
    for name, job in jobs.items():
        job.finish()
        assert kept(job, "rank-1.0.log", "../both").read_text() == f"{name} 1\n"
        assert kept(job, "events.jsonl", "../both").read_text() == (job.folder / "events.jsonl").read_text()


def test_events_that_cannot_be_written_do_not_stop_the_job(run):
    assert run("--events", "/dev/full", "echo", "done").stdout == "done\n"


def writers(text):
    return set(re.findall(r"^\S+Z INFO \S+:\d+ (agent|rank \d+): ", text, re.MULTILINE))


def logs(job, folder="logs"):
    return {path.name: writers(path.read_text()) for path in (job.folder / folder).glob("ttp_log*")}


def test_by_default_ranks_write_to_their_agents_log(run):
    job = run("-n", 2, *TRAIN, 2)
    assert logs(job) == {f"ttp_log.log.{job.process.pid}": {"agent", "rank 0", "rank 1"}}


def test_a_fault_hook_may_run_keel_without_a_warning(start):
    hook = f"{KEEL} config >/dev/null 2>said; mv said hooked"
    job = start("--max-restarts", 1, "--on-fault-exec", hook, *shell("mkdir once || exec sleep 1000; exit 1"))
    job.wait_for((job.folder / "hooked").exists, "the hook")
    assert (job.folder / "hooked").read_text() == ""


def test_each_process_logs_under_ttp_log_path(run):
    moving = shell('cd / && exec "$0" "$@"')
    job = run("-n", 2, *moving, *TRAIN, 2, env={"TTP_LOG_PATH": "deep/down"})
    expected = {pid: f"rank {rank}" for rank, pid in job.pids().items()} | {job.process.pid: "agent"}
    assert logs(job, "deep/down") == {f"ttp_log.log.{pid}": {who} for pid, who in expected.items()}
    assert not (job.folder / "logs").exists()


def test_ttp_log_mode_joins_the_logs(run):
    job = run("-n", 2, *TRAIN, 2, env={"TTP_LOG_MODE": "ONLY_ONE"})
    assert logs(job) == {"ttp_log.log": {"agent", "rank 0", "rank 1"}}


def test_ttp_log_level_quietens_agent_and_ranks(run):
    job = run("-n", 2, *TRAIN, 2, env={"TTP_LOG_MODE": "ONLY_ONE", "TTP_LOG_LEVEL": "WARNING"})
    assert logs(job) == {"ttp_log.log": set()}


def test_a_script_that_is_not_executable_needs_its_interpreter(run, tmp_path):
    (tmp_path / "train.sh").touch()
    assert "put its interpreter before it" in run("train.sh", cwd=tmp_path, status=2).stderr


def test_ttp_log_stdout_prints_the_log(run):
    job = run("-n", 2, *TRAIN, 2, env={"TTP_LOG_STDOUT": 1})
    assert (writers(job.stdout), logs(job)) == ({"agent", "rank 0", "rank 1"}, {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no command to run"),
        ("no-such-program", "cannot run no-such-program: command not found"),
        ("./absent", "cannot run ./absent: No such file"),
        ("absent.py", "cannot run absent.py: No such file"),
        ("python3 -u absent.py", "cannot run absent.py: No such file"),
        ("--python ./absent ../text.py", "cannot run ./absent: No such file"),
        ("/tmp", "cannot run /tmp: Is a directory"),
        ("--no-python ../text.py", "cannot run ../text.py: Permission denied"),
        ("../headless", "has no #! line"),
        ("../orphan", "the interpreter that it names, does not exist"),
        ("-m --no-python tool", "-m and --no-python exclude each other"),
        ("--stuck-after soon true", "--stuck-after"),
        ("--log-dir ../text.py/logs true", "cannot create the log directory ../text.py/logs"),
        ("--log-dir /proc/keel true", "cannot create the log directory /proc/keel"),
        ("--log-dir /proc true", "/proc"),
        ("--log-dir ../link true", "the log directory ../link is a symbolic link"),
        ("--events absent/events true", "cannot write events to absent/events"),
    ],
)
def test_a_bad_start_gets_one_message(run, tmp_path, words, message):
    write(tmp_path / "text.py", "")
    write(tmp_path / "headless", "true\n").chmod(0o755)
    write(tmp_path / "orphan", "#!/no/such/interpreter\n").chmod(0o755)
    (tmp_path / "link").symlink_to(tmp_path)
    job = run("-n", 4, *words.split(), status=2)
    assert message in only_message(job)
    assert not job.events("started")


def limit(name, amount, soft=False):
    kind = getattr(resource, f"RLIMIT_{name}")
    return lambda: resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1] if soft else amount))


@pytest.mark.parametrize(
    ("size", "purpose"), [("1K", "the board"), ("100K", "snapshots"), ("2M", "collectives")]
)
def test_too_low_a_memory_limit_gets_one_message(run, size, purpose):
    job = run("-n", 4, "--memory-limit", size, *TRAIN, 5, status=1)
    assert re.match(
        f"too little shared memory for {purpose}: the job needs .* --memory-limit", only_message(job)
    )
    assert [event["kind"] for event in job.events("fault")] == ([] if purpose == "the board" else ["memory"])


@pytest.mark.parametrize("kib", [4, 100, 1000])
def test_too_low_a_file_size_limit_gets_one_message(run, kib):
    job = run("-n", 4, *TRAIN, 5, status=1, preexec_fn=limit("FSIZE", kib * 1024))
    assert re.match("cannot reserve .* of shared memory.* raise `ulimit -f`", only_message(job))


def test_too_few_descriptors_get_one_message(run):
    job = run("-n", 8, *TRAIN, 5, status=1, preexec_fn=limit("NOFILE", 40))
    assert "raise `ulimit -n`" in only_message(job)


@pytest.mark.skipif(
    "-fsanitize" in (BUILD / "compile_commands.json").read_text(), reason="sanitizers need all the addresses"
)
def test_too_little_address_space_gets_one_message(start):
    """Lowers the ranks' limit from ample until it is too low, in steps smaller than the group's segment."""

    def start_within(mib):
        return start("-n", 8, "prlimit", f"--as={mib << 20}", *TRAIN, 1)

    for mib in range(20, 0, -1):
        if start_within(mib).wait_event("finished")["status"] != 0:
            break
    for lower in mib, mib - 2:
        job = start_within(lower).finish(1)
        assert re.match("cannot map .* of shared memory.* `ulimit -v`", only_message(job))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no file to train on"),
        ("absent", "cannot open absent: No such file"),
        (".", ". is a directory"),
        ("pipe", "pipe is not a regular file"),
        ("empty", "empty is empty"),
        ("short", "short is too short"),
        ("short other", "unexpected argument 'other'"),
        ("short --step 3", "unexpected argument '--step'"),
        *(
            (f"short --steps{n}", "--steps takes a whole number")
            for n in ("", " 0", " -1", "=2x", "=" + "9" * 30)
        ),
    ],
)
def test_keel_train_refuses_bad_input(tmp_path, words, message):
    os.mkfifo(tmp_path / "pipe")
    write(tmp_path / "empty", "")
    write(tmp_path / "short", "abc")
    result = subprocess.run(
        [KEEL_TRAIN, *words.split()], cwd=tmp_path, env=clean_environment(), capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(f"keel-train: {re.escape(message)}.*\n", result.stderr)


def test_bad_input_on_every_rank_is_not_retried(run):
    job = run("-n", 3, KEEL_TRAIN, "absent", status=1)
    assert (len(job.events("started")), len(job.events("fault"))) == (3, 1)
    assert "  | keel-train: cannot open absent" in job.stderr


def test_a_job_inside_a_job_is_a_job_of_its_own(run):
    inner = KEEL, "run", "-n", 2, *shell("echo $RANK of $WORLD_SIZE")
    assert lines(run("-n", 3, *inner).stdout) == ["0 of 2"] * 3 + ["1 of 2"] * 3
