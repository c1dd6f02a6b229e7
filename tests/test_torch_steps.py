"""`keel.torch.steps` and `State`, apart from DistributedDataParallel."""

import copy
import random

import pytest
from harness import SCRIPTS
from results import results, strategies

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def api():
    import keel.torch

    return keel.torch


def test_the_loop_under_faults(run):
    job = run("-n", 3, SCRIPTS / "steps_behaviour.py", "0:step:0", "2:step:2", "1:step:5")
    assert results(job, 3) == dict.fromkeys(range(3), "step 5 total 45")
    assert strategies(job) == ["replace"] * 3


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
