"""Whole logs: those that captures/capture.py took from real faults, and the samples in ../shared."""

import gzip
import json
import re
from datetime import datetime, timedelta

import pytest
from diagnosing import diagnose, keel, verdict, write
from harness import ROOT

SAMPLES = ROOT.parent / "shared" / "logs"
CAPTURES = sorted((ROOT / "tests" / "captures" / "logs").glob("*.log"))

# By the fault that was injected; where it has a rank, that is rank 2.
VERDICTS = {
    "healthy": ("none", []),
    "restart": ("none", []),
    "exception": ("app-exception", [2]),
    "abort": ("app-exception", [2]),
    "all-raise": ("app-exception", []),
    "kill": ("crash-signal", [2]),
    "segfault": ("crash-signal", [2]),
    "segfault-tagged": ("crash-signal", [2]),
    "segfault-unlabelled": ("crash-signal", [2]),
    "exit": ("unknown", [2]),
    "hang": ("collective-timeout", [2]),
    "disk-full": ("disk-full", [2]),
    "fd-limit": ("fd-limit", [2]),
    "host-oom": ("host-oom", [2]),
    "missing-file": ("data-io", [2]),
    "size": ("collective-mismatch", []),  # Only the receiver complains, and it cannot tell who is wrong.
    "size-detail": ("collective-mismatch", [2]),
    "port": ("port-in-use", []),
    "terminate": ("scheduler-kill", []),
    "time-limit": ("scheduler-kill", []),
    "slots": ("bad-config", []),
    "no-program": ("bad-config", []),
}


@pytest.mark.parametrize("log", CAPTURES, ids=lambda log: log.stem)
def test_capture(log):
    assert verdict(log) == VERDICTS[re.sub(r"^(slurm-|torchrun-|mpirun-)+", "", log.stem)]


def an_hour_later(text):
    def move(match):
        moment = datetime.strptime(
            f"2024{match['day'][-5:].replace('-', '').zfill(4)[-4:]} {match['hour']}", "%Y%m%d %H"
        )
        later = moment + timedelta(hours=1)
        day = match["day"][:-5] + f"{later:%m-%d}" if "-" in match["day"] else f"{later:%m%d}"
        return f"{day}{match['gap']}{later:%H}"

    return re.sub(
        r"(?P<day>\d{4}-\d\d-\d\d|(?<=[IWE])\d{4})(?P<gap>[-_ T])(?P<hour>\d\d)(?=:\d\d:)", move, text
    )


def disguised(logs):
    """The logs with one host's clock an hour ahead, addresses in IPv6, and files renamed and compressed."""
    paths = sorted(path.relative_to(logs) for path in logs.rglob("*") if path.is_file())
    files = {}
    for number, path in enumerate(paths):
        text = (logs / path).read_text()
        text = an_hour_later(text) if path.parts[0] == paths[-1].parts[0] else text
        text = re.sub(r"\b(\d+)\.(\d+)\.(\d+)\.(\d+)\b", r"fd00::\1:\2:\3:\4", text)
        # Where its name is all that gives a file's rank, it has to keep it.
        name = (
            path.name
            if path.name.startswith("worker_")
            else f"saved{chr(ord('a') + number % 26) * (number + 1)}"
        )
        files[path.parent / f"{name}.gz"] = gzip.compress(text.encode())
    return files


def scorable_samples():
    for label in sorted(SAMPLES.glob("*/*/expected.json")):
        expected = json.loads(label.read_text())
        if "NOT SCORABLE" not in expected.get("cause", ""):
            yield pytest.param(label.parent / "logs", expected, id=label.parent.name)


@pytest.mark.parametrize(("logs", "expected"), list(scorable_samples()))
def test_sample(tmp_path, logs, expected):
    assert keel("parse", logs, "-o", tmp_path / "all.keel").returncode == 0
    for path in logs, write(tmp_path / "disguised", disguised(logs)), tmp_path / "all.keel":
        found = diagnose(path)
        assert found["root_ranks"] == expected["root_ranks"], path
        assert found["class"] == expected.get("class", found["class"]), path
        assert found["root_hosts"] == expected.get("root_workers", found["root_hosts"]), path
