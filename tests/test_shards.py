"""Checkpoint files from outside: the safetensors package, `keel export`, other programs and full disks."""

import json
import re
import shutil
import subprocess

import numpy
import pytest
from harness import KEEL, Job
from results import faults
from safetensors.numpy import load_file
from test_sharded import SHARDED, assert_sound


def keel_export(*args, status=0):
    done = subprocess.run([KEEL, "export", *args], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def export(checkpoint, file):
    keel_export(checkpoint, file)
    return file


def region(size, first_holder, step):
    """What tests/programs/sharded has in a region."""
    places = numpy.arange(size)
    return (size + first_holder + places + step * (places % 5 + 1)).astype(numpy.uint8)


def assert_exported(file, step):
    wanted = {"all": (100003, 0), "own": (77, 0), "half": (50001, 0), "rank2/half": (50001, 2)}
    wanted |= {f"rank{rank}/own": (77, rank) for rank in range(1, 5)}
    wanted |= {f"edge{rank + 1}": (70001, rank) for rank in range(5)}
    numpy.testing.assert_equal(load_file(file), {name: region(*form, step) for name, form in wanted.items()})


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A directory with checkpoints of 5 ranks at steps 3 and 6."""
    folder = tmp_path_factory.mktemp("shards")
    for step in 3, 6:
        args = ["-n", 5, "--on-fault", "dump", "--checkpoint-dir", "saved", SHARDED, 9, f"kill:2:{step}"]
        job = Job(folder / f"job{step}", args, cwd=folder)
        try:
            assert "wrong" not in job.finish(75).stdout
        finally:
            job.close()
    return folder / "saved"


@pytest.fixture
def own_copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_the_safetensors_package_reads_shards_that_hold_each_byte_once(saved):
    folder = saved / "000002-step-6"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["step"], manifest["world_size"]) == (1, 6, 5)
    tensors = [item for shard in manifest["shards"] for item in load_file(folder / shard["file"]).items()]
    assert sum(data.size for _, data in tensors) == 100003 + 5 * 77 + 2 * 50001 + 5 * 70001
    slices = [(re.findall(r"\d+", name), data) for name, data in tensors if name.startswith("all[")]
    assert len(slices) == 5
    for (start, end), data in slices:
        numpy.testing.assert_equal(data, region(100003, 0, 6)[int(start) : int(end)])


def test_export_joins_the_newest_whole_checkpoint(own_copy, tmp_path):
    file, shard = tmp_path / "out.safetensors", own_copy / "000002-step-6" / "rank-00003.safetensors"
    assert_exported(export(own_copy, file), 6)
    flip(shard, -1)
    assert f"{shard} is damaged" in keel_export(shard.parent, file, status=1).stderr
    assert_exported(file, 6)
    assert f"{shard} is damaged" in keel_export(own_copy, file).stderr
    assert_exported(file, 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", file.name]


def test_export_says_what_is_wrong_with_its_arguments(saved, tmp_path):
    assert "name a checkpoint and a file" in keel_export(saved, status=2).stderr
    assert "name the file second" in keel_export(saved, "-o", tmp_path / "out", status=2).stderr
    assert "No such file" in keel_export(tmp_path / "none", tmp_path / "out", status=2).stderr
    assert "is not a plain file" in keel_export(saved, tmp_path, status=2).stderr
    assert "holds no checkpoint" in keel_export(tmp_path, tmp_path / "out", status=1).stderr
    assert "cannot create" in keel_export(saved, tmp_path / "none" / "out", status=1).stderr


def test_sharded_state_resumes_on_other_nodes(cluster, saved):
    job = cluster([1, 4], "--resume", saved / "000002-step-6", SHARDED, 9, "kill:0:6")
    assert_sound(job.finish(), 5, 9)
    assert "rank 4 began at 6" in job.stdout


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("longer", 'region "half" has 50002 bytes now, but was saved with 50001'),
        ("renamed", 'region "half" was saved, but is not protected now'),
        ("alone", 'region "half" was saved as held by other ranks than now'),
    ],
)
def test_another_program_is_refused_by_name(run, own_copy, act, words):
    before = {path: path.read_bytes() for path in own_copy.glob("*-step-*/*")}
    job = run("-n", 5, "--checkpoint-dir", own_copy, SHARDED, 9, f"{act}:-1:0", status=1)
    assert faults(job) == [("mismatch", [])] and len(job.events("started")) == 5
    assert words in (message := job.events("fault")[0]["message"]) and "000002-step-6" in message
    assert {path: path.read_bytes() for path in own_copy.glob("*-step-*/*")} == before


def test_only_replicated_state_resumes_at_another_world_size(run, saved, tmp_path):
    job = run("-n", 4, "--resume", saved / "000002-step-6", SHARDED, 9, status=1)
    assert "needs its world size of 5" in job.stderr
    plain = "--checkpoint-dir", tmp_path / "plain", SHARDED, 5, "plain:-1:0"
    run("-n", 3, "--on-fault", "dump", *plain, "kill:1:4", status=75)
    wrong = sorted(re.findall("wrong: .*", run("-n", 4, *plain).stdout))
    assert wrong == [f"wrong: own of rank {rank} at step 4" for rank in range(4)]


def test_a_checkpoint_past_the_last_step_runs_no_step(run, saved):
    job = run("-n", 5, "--resume", saved / "000002-step-6", SHARDED, 4)
    assert "rank 0 began at -1" in job.stdout


def test_a_full_disk_leaves_the_checkpoint_before(start, saved, tmp_path):
    """The file system has room for one checkpoint and a half, and exists for this job only."""
    small, after = tmp_path / "small", tmp_path / "after"
    small.mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*mount, f"mount -t tmpfs none {small}"], capture_output=True).returncode:
        pytest.skip("a tmpfs of its own takes root or unprivileged user namespaces")
    script = f"mount -t tmpfs -o size=900k none {small} && cp -r {saved}/000001-step-3 {small} && "
    script += f'"$@"; status=$?; cp -r {small} {after}; exit $status'
    args = "-n", 5, "--on-fault", "dump", "--checkpoint-dir", small, SHARDED, 9, "kill:1:5"
    job = start(*args, through=[*mount, script, "sh"]).finish(1)
    assert "No space left on device" in job.stderr
    assert sorted(path.name for path in after.iterdir()) == [".lock", "000001-step-3"]
    assert_exported(export(after, tmp_path / "out"), 3)
