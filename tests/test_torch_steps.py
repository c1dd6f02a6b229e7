"""`keel.torch.steps` and `State`, apart from DistributedDataParallel."""

import copy
import os
import random
import signal
import time

import pytest
from harness import SCRIPTS
from results import faults, results, strategies

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def api():
    import keel.torch

    return keel.torch


def test_the_loop_under_faults(run):
    job = run("-n", 3, SCRIPTS / "steps_behaviour.py", "0:step:0", "2:step:2", "1:step:5")
    assert results(job, 3) == dict.fromkeys(range(3), "step 5 total 45")
    assert strategies(job) == ["replace"] * 3
    assert "with step:`" not in job.stderr


def test_what_cannot_be_protected_is_refused_by_name(api):
    import torch

    with pytest.raises(TypeError, match=r"state\['best'\] is a float.*keel\.torch\.State"):
        api.steps(1, state={"best": 0.5})
    with pytest.raises(TypeError, match=r"state\['x'\] is a Tensor"):
        api.steps(1, state={"x": api.replicated(torch.zeros(1))})
    with pytest.raises(TypeError, match="must be a dict"):
        api.steps(1, state=[torch.nn.Linear(1, 1)])
    with pytest.raises(TypeError, match="'model' has its own state_dict"):
        api.State(model=torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="total=-1"):
        api.steps(-1, state={})


def test_a_value_that_cannot_be_pickled_is_refused_by_name(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import keel.torch\n"
        "for step in keel.torch.steps(1, state={'extra': keel.torch.State(f=lambda: 0)}): print('ran')\n"
    )
    job = run("--max-restarts", 0, script, status=1)
    assert "TypeError: cannot protect state['extra']" in job.stderr and "ran" not in job.stdout


def test_what_a_replacement_would_not_know_is_refused(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pytest, torch, keel.torch\n"
        "model, state = torch.nn.Linear(1, 1), {}\n"
        "with pytest.raises(TypeError, match='nets.0. has its own state_dict'):\n"
        "    keel.torch.State(nets=[model])\n"
        "extra = keel.torch.State()\n"
        "extra.opt = torch.optim.SGD(model.parameters())\n"
        "with pytest.raises(TypeError, match='opt. in State would come back as a copy'):\n"
        "    extra.state_dict()\n"
        "with pytest.raises(keel.Error, match='late.. was set inside the loop'):\n"
        "    for step in keel.torch.steps(2, state=state):\n"
        "        with step, pytest.raises(keel.Error, match='one loop'):\n"
        "            state['late'] = model\n"
        "            next(keel.torch.steps(1, state={}))\n"
    )
    run("--max-restarts", 0, script)


def test_a_loop_without_the_block_draws_one_warning(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import keel.torch\nfor step in keel.torch.steps(3, state={}, data=[1]): pass\n")
    job = run(script)
    assert job.stderr.count("script.py:2: UserWarning: the body of this loop is not inside `with step:`") == 1


def test_state_is_restored_in_place_unless_it_was_assigned(api):
    import torch

    weight, items, rng, other = torch.ones(2, requires_grad=True), [1], random.Random(1), torch.zeros(2)
    state = api.State(weight=weight, items=items, rng=rng, alias=torch.ones(2), count=1)
    saved, drawn = copy.deepcopy(state.state_dict()), rng.random()
    weight.data += 1
    items.append(2)
    state.alias, state.count, state.added = other, 2, "later"
    state.load_state_dict(saved)
    assert state.weight is weight and weight.tolist() == [1, 1]
    assert state["items"] is items and items == [1] and rng.random() == drawn
    assert state.alias.tolist() == [1, 1] and other.tolist() == [0, 0]
    assert state.count == 1 and not hasattr(state, "added")


@pytest.mark.soak
def test_a_recovery_waits_for_a_declared_section(start, tmp_path):
    """Rank 1 stays in its section for longer than --stuck-after; rank 2 later outstays its own."""
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, keel.torch\n"
        "rank = int(os.environ['RANK'])\n"
        "for step in keel.torch.steps(3, state={}):\n"
        "    with step:\n"
        "        if rank == step.index > 0 and not step.repeated:\n"
        "            with keel.section('outer', None if rank == 1 else 0.1), keel.section('saving', 0.1):\n"
        "                print('in section')\n"
        "                while rank == 2 or not os.path.exists('go'): time.sleep(0.01)\n"
    )
    job = start("-n", 3, "--stuck-after", "2s", "--no-stuck-detection", script)
    job.wait_output("in section")
    os.kill(job.pids()[0], signal.SIGKILL)
    overdue = job.wait_event("fault")["time"] + 3
    job.wait_for(lambda: time.time() > overdue, "the end of --stuck-after")
    (job.folder / "go").touch()
    job.wait_output("in section", 2)
    os.kill(job.pids()[0], signal.SIGKILL)
    assert faults(job.finish()) == [("killed", [0]), ("killed", [0]), ("stuck", [2])]
    assert job.events("fault")[-1]["message"].endswith('in step 2, in section "saving"')
    assert strategies(job) == ["replace", "restart"]


@pytest.mark.soak
def test_an_exception_that_meets_a_barrier_on_its_way_out_is_recovered_from(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import keel.torch, torch.distributed as dist\n"
        "dist.init_process_group('keel')\n"
        "try:\n"
        "    for step in keel.torch.steps(3, state={}):\n"
        "        with step:\n"
        "            dist.barrier()\n"
        "            assert dist.get_rank() != 1 or step.index != 1 or step.repeated, 'disk full'\n"
        "finally:\n"
        "    dist.barrier()\n"
    )
    job = run("-n", 3, script)
    assert faults(job) == [("exited", [1])] and strategies(job) == ["replace"]
    assert "disk full" in job.stderr


@pytest.mark.soak
def test_a_gloo_group_made_inside_the_loop_starts_all_ranks_again(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, keel.torch, torch.distributed as dist\n"
        "dist.init_process_group('keel')\n"
        "group = None\n"
        "for step in keel.torch.steps(3, state={}):\n"
        "    with step:\n"
        "        group = group or dist.new_group(backend='gloo')\n"
        "        dist.barrier(group)\n"
        "        dist.barrier()\n"
        "        if dist.get_rank() == step.index == 1 and not step.repeated: os.kill(os.getpid(), 9)\n"
    )
    job = run("-n", 3, script)
    assert faults(job) == [("killed", [1])] and strategies(job) == ["restart"]
