"""MindIO TFT's interface under other launchers, with PyTorch, and as a package."""

# ruff: noqa: F811
import os
import signal
import subprocess
import sys

import pytest
from harness import PLAIN_LIBRARY, ROOT, clean_environment
from launcher import PYTHON, write
from results import faults, results
from test_launchers import TORCHRUN
from tft_jobs import ALIAS, EXAMPLE, TRAINING, ends, outcomes, soak

# isort: split
from test_launchers import launch, port  # noqa: F401
from tft_jobs import pytestmark, unbroken  # noqa: F401


@soak
def test_ranks_of_an_unknown_launcher_meet_at_the_controllers_address(launch, port, unbroken):
    script = 'for i in 0 1 2 3; do MS_NODE_ID=$i "$@" & done; wait'
    command = "bash", "-c", script, "bash", sys.executable, TRAINING, "--port", port
    assert ends(launch(*command, "1:step:3:uce", **ALIAS).finish()) == unbroken


@soak
@pytest.mark.torch
@pytest.mark.parametrize("victim", [0, 1, "torchrun"])
@pytest.mark.parametrize("agent_store", ["True", "False"])
def test_a_dump_under_torchrun_outlives_its_store(launch, port, agent_store, victim):
    """The example's save callback makes a group."""
    env = ALIAS | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": int(agent_store == "False"),
        "KEEL_USE_AGENT_STORE": 0,
    }
    show = "sh", "-c", 'echo "store $TORCHELASTIC_USE_AGENT_STORE"; exec "$@"', "sh", sys.executable
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4", "--no-python"
    job = launch(*TORCHRUN, *flags, *show, EXAMPLE, "--port", port, "--steps", 10**6, "--uce", "1:2", **env)
    assert job.wait_event("recovered")["strategy"] == "retry" and f"store {agent_store}" in job.stdout
    if victim == "torchrun":
        job.process.kill()
    os.kill(job.pids()[2 if victim == "torchrun" else victim], signal.SIGKILL)
    job.fail()
    assert (job.folder / job.events("checkpoint")[0]["path"]).exists(), job.report()
    assert job.events("finished")[0]["status"] == 75 and len(faults(job)) == 2


EVERY_STRATEGY = "--uce", "1:5", "--kill", "2:10", "--kill", "3:15", "--replacements", 1


@pytest.mark.torch
def test_the_gloo_example_goes_through_retry_recover_and_dump(run, port):
    job = run("-n", 4, *PYTHON, EXAMPLE, "--port", port, *EVERY_STRATEGY, status=75, env=ALIAS)
    assert faults(job) == [("memory", [1]), ("killed", [2]), ("killed", [3])]
    assert outcomes(job) == [("retry", True), ("replace", True)]
    assert job.events("checkpoint")[0]["step"] == 15 and job.stdout.count("(0)") == 3
    assert (job.folder / "tft-checkpoints" / "latest.pt").exists()


@soak
@pytest.mark.torch
@pytest.mark.parametrize("agent_store", ["True", "False"])
def test_the_gloo_example_ends_with_the_unbroken_runs_bytes(run, port, agent_store):
    command = "-n", 4, *PYTHON, EXAMPLE, "--port", port
    env = ALIAS | {"TORCHELASTIC_USE_AGENT_STORE": agent_store}
    expected = results(run(*command, env=env), 4)
    job = run(*command, *EVERY_STRATEGY, status=75, env=env)
    assert results(run(*command, cwd=job.folder, env=env), 4) == expected
    assert results(run(*command, "--kill", "0:3", "--kill", "1:3", "--uce", "2:9", env=env), 4) == expected


@soak
@pytest.mark.torch
@pytest.mark.parametrize(("value", "listens"), [("True", False), ("False", True)])
def test_torchelastic_use_agent_store_decides_whether_rank_0_is_a_server(run, tmp_path, value, listens):
    script = """
        import os, socket
        import torch.distributed as dist
        import mindio_ttp
        dist.init_process_group("gloo")
        print(socket.socket().connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0)
        dist.barrier()
    """
    env = ALIAS | {"TORCHELASTIC_USE_AGENT_STORE": value}
    assert (
        run("-n", 2, *PYTHON, write(tmp_path / "s.py", script), env=env).stdout.split() == [str(listens)] * 2
    )


def test_a_script_that_imports_only_mindio_ttp_is_forked_from_the_warm_spare(run, tmp_path):
    script = write(tmp_path / "s.py", "import sys, mindio_ttp; print('keel._spare' in sys.modules)")
    assert run("-n", 1, *PYTHON, script, env=ALIAS).stdout == "True\n"


def test_mindio_ttp_is_keels_only_by_choice_and_bad_calls_say_why(tmp_path):
    script = """
        import importlib.util, runpy, sys
        import keel.tft
        assert not importlib.util.find_spec("mindio_ttp")
        keel.tft.install()
        from mindio_ttp.framework_ttp.ttp_decorator import *
        from mindio_ttp.utils import tft_set_update_end_time

        def refused(function, *arguments):
            try:
                function(*arguments)
            except (Exception, SystemExit) as error:
                print(repr(error))

        refused(tft_start_updating_os)
        refused(tft_init_processor, 1, 1, False)
        tft_init_processor(0, 1, False)
        refused(tft_start_processor, "0.0.0.0", 8000)
        refused(tft_start_processor, "127.0.0.1", 80)
        tft_start_processor("127.0.0.1", 8000)
        refused(tft_end_updating_os, 0)
        refused(tft_set_optimizer_replica, 0, [{"rank_list": [0], "replica_cnt": 2, "replica_shift": 0}])
        refused(tft_set_dp_group_info, 0, [0, 0])
        refused(tft_register_stop_handler, None)
        refused(tft_register_exception_handler, "x", "RS_OTHER", str)
        refused(tft_report_error, 9)
        refused(set_mindio_export_version, "other")
        tft_start_updating_os(), tft_end_updating_os(1), tft_pause_train(1)
        print(tft_get_repair_type(), tft_get_repair_step(), tft_is_reboot_node(), "torch" in sys.modules)
        refused(tft_exception_handler(lambda: 1 / 0))
        runpy.run_module("keel.tft", run_name="__main__")
    """
    env = clean_environment(
        {"PYTHONPATH": ROOT / "python", "MINDIO_FOR_MINDSPORE": 1, "KEEL_LIBRARY": PLAIN_LIBRARY}
    )
    done = subprocess.run(
        [sys.executable, write(tmp_path / "s.py", script)], env=env, capture_output=True, text=True
    )
    expected = [
        "not running",
        *["SystemExit(2)"] * 3,
        "from 1",
        "must divide",
        "distinct",
        "callable",
        "RS_OTHER",
    ]
    expected += [
        "no ReportState",
        "MindSpeed",
        "unknow 0 False False",
        "ZeroDivision",
        "python/keel/tft/alias",
    ]
    for words, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert words in line, done.stderr
    assert "from 0 to 0" in done.stderr and "'0.0.0.0'" in done.stderr and "1024 to 65535" in done.stderr
