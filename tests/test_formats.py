"""Files that release 0.1 wrote or read stay readable. Never make those in frozen/version-1 anew.

A new version of a format gets a folder beside that one, and tests beside these.
"""

import json
import shutil

import pytest
from diagnosing import diagnose, keel
from harness import PROGRAMS, clean_environment
from promises import FROZEN, check_event
from safetensors.numpy import load_file

OLD = FROZEN / "version-1"
SITE = "--rules", OLD / "site.rules", "--ignore", OLD / "site.ignore"


def lines_of(name):
    return [json.loads(line) for line in (OLD / name).read_text().splitlines()]


def whole_diagnosis(*words):
    found = diagnose(*words)
    assert found["not_read"] == []
    return found["class"], found["root_ranks"]


def test_a_c_job_resumes(run):
    job = run("-n", 3, "--resume", OLD / "checkpoint", PROGRAMS / "resumed")
    for rank in range(3):
        state = {"weights": range(200), "stage": range(rank // 2, 100 + rank // 2), "seed": [rank]}
        assert f"rank {rank} step 12\n" in job.stdout
        assert all(f"rank {rank} {name} {bytes(data).hex()}\n" in job.stdout for name, data in state.items())


@pytest.mark.torch
def test_a_pytorch_job_resumes(run):
    """Its pickle names private classes and functions of the package, which must keep their places."""
    job = run("-n", 2, "--resume", OLD / "torch-checkpoint", OLD / "train.py", "resumed")
    assert [(event["step"], event["exact"]) for event in job.events("loaded")] == [(4, True)]
    assert sorted(job.stdout.splitlines()) == (OLD / "train.out").read_text().splitlines()


def test_checkpoints_are_exported(tmp_path):
    def exported(name):
        keel("export", OLD / name, tmp_path / name, check=True)
        return {name: data.tolist() for name, data in load_file(tmp_path / name).items()}

    wanted = {"weights": range(200), "stage": range(100), "rank2/stage": range(1, 101), "seed": [0]}
    wanted |= {"rank1/seed": [1], "rank2/seed": [2]}
    assert exported("checkpoint") == {name: list(data) for name, data in wanted.items()}
    assert exported("torch-checkpoint") == json.loads((OLD / "torch-export.json").read_text())


def test_events_are_diagnosed():
    for event in lines_of("events.jsonl"):
        check_event(event)
    assert whole_diagnosis(OLD / "events.jsonl") == ("crash-signal", [2])


def test_records_are_traced_and_diagnosed():
    trace = json.loads(keel("trace", OLD / "records-1.jsonl", check=True).stdout)["traceEvents"]
    calls = [call["call"] for record in lines_of("records-1.jsonl") for call in record["calls"]]
    assert (
        sorted(event["name"].split(" (")[0] for event in trace if event["ph"] == "X") == sorted(calls) != []
    )
    assert whole_diagnosis(OLD / "records-1.jsonl") == ("collective-timeout", [1])


def test_a_parse_file_is_diagnosed():
    assert whole_diagnosis(OLD / "torchrun.parse") == ("app-exception", [2])


@pytest.mark.parametrize("name", ["site.log", "site.parse"])
def test_a_sites_own_rules_apply(name):
    assert whole_diagnosis(*SITE, OLD / name) == ("data-io", [5])


def test_every_key_of_mpi_conf_is_read():
    done = keel("config", "--json", "--mpi-conf", OLD / "mpi.conf", env=clean_environment(), check=True)
    found = {
        row["key"]: row["value"] for row in json.loads(done.stdout).values() if ".conf:" in row["source"]
    }
    assert found == {
        "PMIxCliTmpDirBase": "/var/tmp/%n",
        "PMIxCollFence": "ring",
        "PMIxDebug": 1,
        "PMIxDirectConn": False,
        "PMIxDirectConnEarly": True,
        "PMIxDirectConnUCX": True,
        "PMIxDirectSameArch": True,
        "PMIxEnv": "A=1;B=two words",
        "PMIxFenceBarrier": True,
        "PMIxNetDevicesUCX": "mlx5_0:1",
        "PMIxTimeout": 45,
        "PMIxTlsUCX": "rc,self",
    }


@pytest.mark.parametrize(
    ("name", "mark", "command", "words"),
    [
        (
            "events.jsonl",
            '"version": ',
            ["diagnose"],
            "of version 2, in a format that this Keel does not read",
        ),
        (
            "records-1.jsonl",
            '"version":',
            ["diagnose"],
            "of version 2, in a format that this Keel does not read",
        ),
        ("records-1.jsonl", '"version":', ["trace"], "has records of version 2"),
        ("torchrun.parse", '"keel-parse":', ["diagnose"], "in a format that this Keel does not read"),
        ("site.rules", "keel-rules ", ["diagnose", OLD / "site.log", "--rules"], "this Keel reads format 1"),
    ],
)
def test_a_newer_file_is_refused_by_name(tmp_path, name, mark, command, words):
    (tmp_path / name).write_text((OLD / name).read_text().replace(f"{mark}1", f"{mark}2"))
    done = keel(*command, tmp_path / name, text=True)
    assert done.returncode > (command[0] == "diagnose") and words in done.stderr and name in done.stderr


def test_a_newer_checkpoint_is_neither_passed_over_nor_removed(run, tmp_path):
    folder = shutil.copytree(OLD / "checkpoint", tmp_path / "saved" / "000001-step-12")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    job = run("-n", 3, "--checkpoint-dir", folder.parent, PROGRAMS / "resumed", status=1)
    assert (
        "has version 2, and this Keel reads version 1" in job.stderr and not job.stdout and manifest.exists()
    )
