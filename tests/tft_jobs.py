"""What the tests of MindIO TFT's interface share."""

import json
import subprocess
import sys

import pytest
from harness import PLAIN_LIBRARY, ROOT, SCRIPTS, clean_environment, run_for_module, wait_until
from launcher import PYTHON
from test_launchers import TORCHRUN, launch, port  # noqa: F401

soak = pytest.mark.soak
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not PLAIN_LIBRARY.exists(), reason="needs the plain build"),
]
TRAINING, EXAMPLE = SCRIPTS / "tft_training.py", ROOT / "examples" / "tft.py"
ALIAS = {"PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'python/keel/tft/alias'}", "KEEL_LIBRARY": PLAIN_LIBRARY}
SHORT = "--action-time-limit", "3s"
RETRY, RECOVER = (
    ["stop", "clean", "repair", "rollback"],
    ["stop", "clean", "rebuild_group", "repair", "rollback"],
)
MANAGERS = "faults", "stopped", "offer", "result", "returned"


def said(job, *names, rank=None):
    """What the ranks have printed: rank, name, arguments."""
    lines = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("[")]
    return [line for line in lines if line[1] in names and rank in (None, line[0])]


def calls(job, rank):
    names = [json.loads(line)[:2] for line in job.stdout.splitlines()]
    return [name for who, name in names if who == rank and name not in (*MANAGERS, "type", "end", "waits")]


def ends(job):
    return sorted(said(job, "end"))


def outcomes(job):
    return [(event["strategy"], event["exact"]) for event in job.events("recovered")]


def reports(job):
    return [tuple(line[2:]) for line in said(job, "result")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = run_for_module(tmp_path_factory, "-n", 4, *PYTHON, TRAINING, "--port", 9999, env=ALIAS)
    assert len(ends(job)) == 4 and calls(job, 0) == []
    return ends(job)


@pytest.fixture
def train(start, port):  # noqa: F811
    def start_training(*args, flags=(), env=None, **options):
        return start(
            "-n", 4, *flags, *PYTHON, TRAINING, "--port", port, *args, env=ALIAS | (env or {}), **options
        )

    return start_training


@pytest.fixture
def manager(tmp_path, port):  # noqa: F811
    """A controller in a process of its own, which makes the calls that it is given."""
    started = []

    class Alone:
        def __init__(self, choose, *args):
            command = [
                sys.executable,
                TRAINING,
                "--port",
                str(port),
                "--manager-alone",
                "--choose",
                choose,
                *args,
            ]
            with open(tmp_path / "manager", "w") as output:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=output, env=clean_environment(ALIAS), text=True
                )
            started.append(self.process)
            self.wait("ready")

        @property
        def stdout(self):
            return (tmp_path / "manager").read_text()

        def wait(self, name, count=1):
            return wait_until(lambda: said(self, name)[count - 1 :], name, lambda: self.stdout)[0][2:]

        def call(self, name, *arguments):
            count = len(said(self, "returned"))
            print(json.dumps([f"tft_{name}", *arguments]), file=self.process.stdin, flush=True)
            return self.wait("returned", count + 1)[0]

    yield Alone
    for process in started:
        process.kill()
        process.communicate()


def assert_saved(job, step=None):
    [checkpoint] = job.finish(75).events("checkpoint")
    assert checkpoint["path"] == f"saved-{checkpoint['step']}" and step in (None, checkpoint["step"])


def assert_resumes(train, job, unbroken, step=None):
    assert_saved(job, step)
    assert ends(train(cwd=job.folder).finish()) == unbroken
