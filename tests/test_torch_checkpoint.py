"""PyTorch's state in checkpoints: resuming, exporting, and refusing what does not fit."""

import io
import os
import pickle

import pytest
from harness import SCRIPTS, Job
from results import faults, results, strategies
from test_shards import export

pytestmark = pytest.mark.torch
SCRIPT = SCRIPTS / "resuming.py"


def dump(folder, ranks, *change):
    """The directory of a checkpoint at step 4."""
    (folder / "kill-4").touch()
    args = ["-n", ranks, "--on-fault", "dump", "--checkpoint-dir", "saved", SCRIPT, 8, *change]
    job = Job(folder / "dumping", args, cwd=folder)
    try:
        assert job.finish(75).events("checkpoint")[0]["step"] == 4
    finally:
        job.close()
    return folder / job.events("checkpoint")[0]["path"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return dump(tmp_path_factory.mktemp("torch"), 3)


@pytest.mark.soak
def test_the_export_has_what_a_smaller_job_resumes_with(run, saved, tmp_path):
    import torch
    from safetensors.torch import load_file

    job = run("-n", 2, "--resume", saved, SCRIPT, 4)
    assert "rank 1 step 4 lr [0.005]" in job.stdout
    final, tensors = torch.load(job.folder / "final-0.pt"), load_file(export(saved, tmp_path / "all"))
    model = {name.removeprefix("model."): t for name, t in tensors.items() if name.startswith("model.")}
    torch.testing.assert_close(model, dict(final["model"]), rtol=0, atol=0)
    assert torch.equal(tensors["opt.state.0.exp_avg"], final["opt"]["state"][0]["exp_avg"])
    buffer = "module.1.running_mean"
    assert torch.equal(
        tensors[f"rank1/model.{buffer}"], torch.load(job.folder / "final-1.pt")["model"][buffer]
    )
    assert "rank1/model.module.0.weight" not in tensors and tensors["average.weight"].shape == (8, 16)
    assert tensors["extra.waves"].view(torch.complex128).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("dtype", "'module.scale' is torch.float16 [3] now, but torch.bfloat16 [3] in the checkpoint"),
        *(
            pytest.param(*case, marks=pytest.mark.soak)
            for case in [
                ("wider", "size mismatch for module.3.weight"),
                ("optimizer", "state['opt'] is an optimizer RMSprop now, but an optimizer Adam"),
                ("state", "state['extra']: 'waves' is torch.complex128 [3] now, but torch.complex128 [2]"),
            ]
        ),
    ],
)
def test_another_model_is_refused_by_name(run, saved, change, words):
    job = run("-n", 1, "--resume", saved, SCRIPT, 8, change, status=1)
    assert faults(job) == [("mismatch", [])] and len(job.events("started")) == 1
    assert words in (message := job.events("fault")[0]["message"]) and saved.name in message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("wider", "size mismatch for module.3.weight"),
        pytest.param("deeper", "module.7.weight", marks=pytest.mark.soak),
    ],
)
def test_ddp_leaves_it_to_keel_to_refuse_another_model_at_the_same_size(run, saved, change, words):
    job = run("-n", 3, "--resume", saved, SCRIPT, 8, change, status=1)
    assert faults(job) == [("mismatch", [])] and len(job.events("started")) == 3
    assert words in (message := job.events("fault")[0]["message"]) and saved.name in message


@pytest.mark.soak
def test_a_model_with_other_strides_resumes_and_recovers(run, saved, tmp_path):
    (tmp_path / "kill-6").touch()
    job = run("-n", 3, "--resume", saved, SCRIPT, 8, "strides", cwd=tmp_path)
    assert "rank 0 began at 4" in job.stdout and strategies(job) == ["replace"]


def test_a_pickle_may_name_only_what_is_trusted():
    import torch

    from keel.torch._trust import Trust

    def load(value, *in_use):
        class Reader(pickle.Unpickler):
            def find_class(self, module, name):
                return Trust(in_use).find(module, name, super().find_class)

        return Reader(io.BytesIO(pickle.dumps(value))).load()

    for function in os.getpid, dump, eval, getattr, torch.load:
        with pytest.raises(pickle.UnpicklingError, match=rf"would run \S+{function.__name__};"):
            load([function], [os.getuid, "text".upper])
    assert load(os.getpid, {"f": os.getpid}) is os.getpid
    with torch.serialization.safe_globals([dump]):
        assert load(dump) is dump


@pytest.mark.soak
def test_a_checkpoint_that_names_a_function_is_refused(run, tmp_path):
    job = run("-n", 2, "--resume", dump(tmp_path, 2, "function"), SCRIPT, 8, status=1)
    assert "it would run posix.getpid" in job.events("fault")[0]["message"]


@pytest.mark.soak
def test_a_larger_job_resumes_and_recovers(run, saved, tmp_path):
    (tmp_path / "kill-6").touch()
    job = run("-n", 5, "--resume", saved, SCRIPT, 8, cwd=tmp_path)
    assert "rank 4 began at 4" in job.stdout and faults(job) == [("killed", [1])]
    assert all("lr [0.0025]" in result for result in results(job, 5).values())


@pytest.mark.soak
@pytest.mark.parametrize("change", [(), ("stages",)])
def test_a_resume_and_a_recovery_across_nodes_are_exact(run, cluster, tmp_path, change):
    unbroken = results(run("-n", 6, SCRIPT, 8, *change), 6)
    job = cluster([2, 4], "--resume", dump(tmp_path, 6, *change), SCRIPT, 8, *change, order=[])
    (job.folder / "kill-6").touch()
    for node in 0, 1:
        job.start(node)
    assert results(job.finish(), 6) == unbroken and "rank 5 began at 4" in job.stdout
    assert strategies(job[0])[-1] == "replace"
