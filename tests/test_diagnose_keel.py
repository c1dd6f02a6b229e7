"""Real jobs under Keel that end with no rank to blame."""

import signal

import pytest
from diagnosing import diagnose, verdict, write
from harness import KEEL_TRAIN, ROOT
from managing import ctl
from saving import FAULTY

TRAIN = [KEEL_TRAIN, ROOT / "LICENSE", "--steps", 5]


def alone(job):
    """The verdict on the terminal's text."""
    return verdict(write(job.folder / "kept", {"out": job.stderr}))


@pytest.mark.parametrize("mode", ["auto", "ONLY_ONE"])
def test_nodes_that_never_met(cluster, run, tmp_path, mode):
    logs = ["--log-dir", tmp_path / "logs", "--log-mode", mode]
    if mode == "auto":
        run("-n", 2, *logs, "--", "sh", "-c", "[ $RANK = 0 ] || kill -SEGV $$; sleep 100", status=1)
    job = cluster([1, 1], *logs, "--join-timeout", "1ms", "true", order=[0])
    job.finish(1)
    assert verdict(tmp_path / "logs") == alone(job[0]) == ("link-setup", [])
    assert verdict(job[0].folder / "events.jsonl") == ("link-setup", [])
    run(*logs, "true")
    assert verdict(tmp_path / "logs") == ("none", [])


def test_only_the_last_of_two_failed_starts_counts(tmp_path):
    def log(minute, text, status):
        head = f"2026-03-14T09:{minute}:53.589793Z {{}} n1:81 agent: "
        return [head.format("ERROR") + text, head.format("INFO") + f"job j{minute} ends with status {status}"]

    first, second = log(10, "no answer from node 0 within 1.0 s", 1), log(20, "it is something new", 2)
    for name, files in {"apart": [first, second], "together": [first + second]}.items():
        logs = {f"ttp_log.log.{8000 + n}": lines for n, lines in enumerate(files)}
        assert verdict(write(tmp_path / name, logs)) == ("bad-config", [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_saves_nothing(start, number):
    job = start("-n", 2, "--log-dir", "logs", "sleep", 1000)
    job.wait_event("started", 2)
    job.process.send_signal(number)
    job.finish(1)
    assert verdict(job.folder / "logs") == alone(job) == ("scheduler-kill", [])


def test_checkpoints_that_are_all_damaged(run, tmp_path):
    flags = ["--log-dir", tmp_path / "logs", "--checkpoint-dir", tmp_path / "saved", "--checkpoint-every", 3]
    run(*flags, *TRAIN)
    for shard in tmp_path.glob("saved/*/*.safetensors"):
        shard.write_bytes(b"")
    job = run(*flags, *TRAIN, status=1)
    assert verdict(tmp_path / "logs") == alone(job) == ("data-io", [])


def test_a_dump_on_request_and_another_model(start, run, tmp_path):
    flags = ["-n", 3, "--log-dir", tmp_path / "logs", "--checkpoint-dir", tmp_path / "saved"]
    job = start(*flags, KEEL_TRAIN, ROOT / "LICENSE", "--steps", 10**9)
    job.wait_event("running")
    ctl(job, "dump")
    job.finish(75)
    assert verdict(tmp_path / "logs") == alone(job) == ("scheduler-kill", [])
    job = run(*flags, FAULTY, 5, status=1)
    assert job.stderr.count("to start afresh") == 1
    assert verdict(tmp_path / "logs") == alone(job) == ("bad-config", [])
    assert diagnose(job.folder / "kept")["summary"] == "the checkpoint does not fit this job"


def test_a_command_that_is_refused(run):
    assert alone(run("--stuck-after", "soon", "true", status=2)) == ("bad-config", [])


@pytest.mark.parametrize(("error", "ranks"), [("KeyError: 1", []), ("KeyError: $RANK", [1])])
def test_ranks_that_fail_alike(run, error, ranks):
    script = (
        f'echo "{error}"; touch said$RANK; [ $RANK = 1 ] || exec sleep 100; '
        "until [ -e said0 ] && [ -e said2 ]; do sleep 0.01; done; exit 1"
    )
    job = run("-n", 3, "--log-dir", "logs", "--", "sh", "-c", script, status=1)
    assert verdict(job.folder / "logs") == ("app-exception", ranks)
    assert "diagnosis" not in job.stderr


@pytest.mark.parametrize(
    "line",
    [
        "keel: cannot write a checkpoint: rank 2's shard is not to be seen in a; all nodes must share the "
        "checkpoint directory",
        "keel._lib.Error: the script asks to be rank 0 of 3, but is rank 0 of 1",
    ],
)
def test_the_wait_for_node_0_is_no_cause(tmp_path, line):
    waiting = "keel: waiting for node 0 (127.0.0.1, port 31871: Connection refused)"
    assert verdict(write(tmp_path / "waits", {"out": [waiting]})) == ("none", [])
    assert verdict(write(tmp_path / "fails", {"out": [waiting, line]})) == ("bad-config", [])
