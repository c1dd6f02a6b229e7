"""The examples that fine-tune distilgpt2. They need the `examples` extra, and download the model."""

import random

import pytest
from harness import ROOT
from results import faults, kill_at_random, results, strategies

pytestmark = [pytest.mark.torch, pytest.mark.soak]

RANKS, STEPS = 3, 24


@pytest.mark.parametrize(
    ("script", "options"),
    [("finetune.py", []), ("finetune.py", ["--fsdp"]), ("finetune_accelerate.py", ["--accumulate", 3])],
    ids=["ddp", "fsdp", "accelerate"],
)
def test_the_weights_end_the_same_under_random_kills(start, run, tmp_path, script, options):
    text = tmp_path / "text"
    text.write_text((ROOT / "LICENSE").read_text()[:2000])  # A few batches an epoch.
    flags = "-n", RANKS, "--max-restarts", 100, "--record-limit", "1GiB"
    flags += "--preload", "transformers.models.gpt2.modeling_gpt2,transformers.models.auto.tokenization_auto"
    command = ROOT / "examples" / script, text, "--steps", STEPS, "--length", 16, "--batch-size", 2, *options
    job = start(*flags, *command, "--output", "tuned")
    kill_at_random(job, random.Random(script), 4, longest_pause=3)
    job.finish()  # Both jobs at once would take 20 GB.
    # The plain loop shows as well that neither `steps` nor `data=` changes the result.
    unbroken = run(*flags, *command, *(["--unprotected"] if script == "finetune.py" else []))
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert len(faults(job)) >= 4 and strategies(job) and " epoch 2 " in job.stdout
    assert (job.folder / "tuned" / "model.safetensors").stat().st_size > 300e6
