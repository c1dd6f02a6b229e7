"""MindIO TFT's interface: callbacks that fail, and second faults."""

# ruff: noqa: F811
import os
import signal

import pytest
from managing import ctl
from results import faults
from tft_jobs import RECOVER, RETRY, SHORT, assert_resumes, assert_saved, ends, reports, said, soak

# isort: split
from test_launchers import port  # noqa: F401
from tft_jobs import pytestmark, train, unbroken  # noqa: F401


@soak
@pytest.mark.parametrize("action", ["raise", "hang", "freeze", "kill"])
@pytest.mark.parametrize(
    ("first", "name"), [*(("uce", name) for name in RETRY), *(("kill", name) for name in RECOVER)]
)
def test_every_callback_of_a_recovery_may_fail(train, unbroken, first, name, action):
    """Ranks 1 and 2 share no shard, so a sound replica is left. Only rank 1 and its donors repair."""
    victim = 1 if name == "repair" else 2
    job = train(f"1:step:4:{first}", f"{victim}:{name}:*:{action}", "--choose", "retry,recover", flags=SHORT)
    if action in ("freeze", "kill"):
        assert ends(job.finish()) == unbroken
    else:
        assert_resumes(train, job, unbroken, step=3)
        assert f"the {name} callback of rank {victim}" in job.events("fault")[1]["message"]
    assert faults(job)[1:] == [({"raise": "exited", "kill": "killed"}.get(action, "stuck"), [victim])]


@soak
@pytest.mark.parametrize("action", ["raise", "hang", "freeze", "kill"])
@pytest.mark.parametrize("name", ["stop", "clean", "save_ckpt", "rename"])
def test_every_callback_of_a_dump_may_fail(train, unbroken, name, action):
    job = train("3:step:4:kill", f"0:{name}:*:{action}", flags=[*SHORT, "--stop-clean-before-dump"])
    assert_resumes(train, job, unbroken, step=3)
    assert [ranks for _, ranks in faults(job)] == [[3], [0]]


@soak
@pytest.mark.parametrize("action", ["raise", "hang"])
def test_an_exit_callback_that_fails_is_named(train, action):
    job = train("1:step:4:kill", f"2:exit:*:{action}", flags=SHORT, env={"MINDIO_FOR_MINDSPORE": 1})
    assert_saved(job, 3)
    assert "the exit callback of rank 2" in job.events("fault")[1]["message"]


@soak
@pytest.mark.parametrize("action", ["raise", "hang", "kill"])
@pytest.mark.parametrize(
    "name", ["downgrade_rebuild", "upgrade_rebuild", "upgrade_repair", "upgrade_rollback"]
)
def test_a_change_of_size_may_fail(train, name, action):
    victim = 2 if name.startswith("upgrade") else 1
    args = "3:step:3:kill", "0:step:5:wait", f"{victim}:zit_{name}:*:{action}", "--zit"
    job = train(*args, "--choose", "upgrade,downgrade", flags=SHORT)
    if action == "kill":
        assert len(ends(job.finish())) == 4
    else:
        assert_saved(job)
    assert [ranks for _, ranks in faults(job)] == [[3], [victim]]


@soak
def test_what_clean_returns_decides_the_repair(train, unbroken):
    job = train("1:step:3:uce", "1:clean:2:1", "--choose", "retry,recover").finish()
    assert ends(job) == unbroken and reports(job) == [(405, "retry"), (0, "recover")]
    job = train("1:step:3:uce", "1:clean:2:2").finish()
    assert not said(job, "repair") and len(said(job, "rollback")) == 4


@soak
def test_a_force_stop_that_answers_no_fault_is_a_fault(train):
    job = train("1:step:3:astray")
    assert_saved(job, 2)
    assert faults(job) == [("exited", [1])]


@soak
@pytest.mark.parametrize(("action", "kind"), [("raise", "exited"), ("hang", "stuck"), ("kill", "killed")])
def test_a_stream_sync_that_fails_leads_to_a_dump(train, action, kind):
    job = train(f"2:stream_sync:*:{action}", "--steps", 10**6, flags=SHORT)
    job.wait_event("running")
    ctl(job, "pause", "--no-wait")
    assert_saved(job)
    assert faults(job) == [(kind, [2])]


@soak
def test_a_pause_outlasts_a_recovery(train):
    """The training is called again, and needs a step to get to a pause point."""
    job = train("--steps", 10**6, "--choose", "recover")
    job.wait_event("running")
    ctl(job, "pause")
    os.kill(job.pids()[1], signal.SIGKILL)
    assert job.wait_event("paused", 2)["step"] > job.events("paused")[0]["step"]
    ctl(job, "resume")
    assert job.wait_event("recovered")["exact"]
