"""Keel's own logs of a job on several nodes, where every node's events repeat the job's."""

import json
from datetime import UTC

import pytest
from diagnosing import START, diagnose, kernel, verdict, write

HOSTS = ["alder", "birch", "cedar", "spare"]
OOM = "torch.OutOfMemoryError: CUDA out of memory."


def event(name, second, **fields):
    time = START.replace(tzinfo=UTC).timestamp() + second
    return {"version": 1, "job": "j1", "time": time, "event": name, **fields}


def started(node, place):
    return [event("started", 0, rank=2 * place + n, pid=100 + n, host=HOSTS[node]) for n in range(2)]


def lost(*nodes, kind="node", second=60):
    ranks = [2 * node + n for node in nodes for n in range(2)] if kind == "node" else []
    hosts = [HOSTS[node] for node in nodes]
    return event("fault", second, kind=kind, ranks=ranks, hosts=hosts, message=f"lost {' and '.join(hosts)}")


def judge(folder, events, others=None):
    """`events` has a list for each node; `others` names further files, by node and name or by path."""
    files = {(node, "events.jsonl"): list(map(json.dumps, own)) for node, own in enumerate(events)}
    paths = {
        key if isinstance(key, str) else f"j1/{HOSTS[key[0]]}/node-{key[0]}/{key[1]}": lines
        for key, lines in (files | (others or {})).items()
    }
    found = diagnose(write(folder, paths))
    return (found["class"], found["root_ranks"], found["root_hosts"]), found


FAILED = event("finished", 99, status=1)
RECOVERED = event("recovered", 62, strategy="replace", step=7)


def test_a_lost_node_is_told_once(tmp_path):
    events = [[*started(n, n), lost(2), FAILED] for n in range(2)] + [started(2, 2)]
    judged, found = judge(tmp_path, events, {(2, "rank-4.0.log"): ["step 7 loss 0.5"]})
    assert judged == ("host-hardware", [4, 5], ["cedar"])
    assert [line["text"] for line in found["evidence"]] == ["lost cedar"]
    assert len(found["chain"]) == 1


def test_the_larger_side_of_a_cut_is_believed(tmp_path):
    events = [[*started(n, n), lost(2), FAILED] for n in range(2)]
    events.append([*started(2, 2), lost(0, 1, second=70), FAILED])
    assert judge(tmp_path, events)[0] == ("host-hardware", [4, 5], ["cedar"])


def test_a_cut_that_leaves_no_majority_blames_no_rank(tmp_path):
    def stranded(node):
        words = f"node {1 - node} on {HOSTS[1 - node]} does not answer, and node {node} has no majority"
        return lost(1 - node) | {"message": words}

    events = [[*started(n, n), stranded(n), FAILED] for n in range(2)]
    assert judge(tmp_path, events)[0] == ("network-link", [], [])


def test_a_link_has_two_hosts(tmp_path):
    events = [[*started(n, n), lost(0, 2, kind="link"), FAILED] for n in range(3)]
    assert judge(tmp_path, events)[0] == ("network-link", [], ["alder", "cedar"])


def test_the_kernel_explains_a_lost_node(tmp_path):
    events = [[*started(n, n), lost(2), FAILED] for n in range(2)] + [started(2, 2)]
    logs = {"messages": [kernel("cedar", "mlx5_core 0000:5e:00.0 ib0: Link down", 55)]}
    assert judge(tmp_path, events, logs)[0] == ("network-link", [4, 5], ["cedar"])


def test_a_job_that_went_on_without_a_node_has_no_fault(tmp_path):
    rest = [lost(2), RECOVERED, event("finished", 99, status=0)]
    events = [started(0, 0) + rest, started(1, 1) + rest, [*started(2, 2), lost(0, 1), FAILED], rest]
    assert judge(tmp_path, events)[0] == ("none", [], [])


def test_a_rank_is_judged_where_it_ran_last(tmp_path):
    exited = event("fault", 90, kind="exited", ranks=[4], hosts=["spare"], message="rank 4 exited")
    rest = [RECOVERED, exited, FAILED]
    events = [[*started(n, n), lost(2), *rest] for n in range(2)]
    events += [started(2, 2), [lost(2), *started(3, 2), *rest]]
    logs = {(2, "rank-4.0.log"): [OOM], (3, "rank-4.0.log"): ["OSError: [Errno 28] No space left on device"]}
    assert judge(tmp_path, events, logs)[0] == ("disk-full", [4], ["spare"])


def test_a_job_that_was_steered_and_saved(tmp_path):
    steered = [
        event("checkpoint", 10, path="/ck/1", step=4),
        event("paused", 11, step=5),
        event("moved", 12, node=1, ranks=[2, 3], hosts=["birch"]),
        event("fault", 20, kind="link", ranks=[1], hosts=["alder"], message="rank 1 has a link error"),
        event("offer", 20, incident=2, strategies=["retry"], faults=[{"kind": "link", "ranks": [1]}]),
    ]
    goes_on = event("checkpoint", 75, path="/ck/2", step=9)
    retried = [*steered, event("recovered", 21, strategy="retry", step=6), goes_on]
    shrunk = [*retried, lost(1), event("resized", 70, strategy="downgrade", nodes=1, world=2), goes_on]
    saved = event("finished", 99, status=75)
    memory = event("fault", 80, kind="memory", ranks=[1], hosts=["alder"], message="rank 1 has an error")
    aborted = event("fault", 80, kind="exited", ranks=[1], hosts=["alder"], message="it ends", abort_code=3)
    for number, (events, expected) in enumerate(
        [
            (retried, ("none", [])),
            (shrunk, ("none", [])),
            ([*shrunk, saved], ("scheduler-kill", [])),
            ([*steered, saved], ("network-link", [1])),
            ([*retried, memory, saved], ("device-hardware", [1])),
            ([*retried, memory | {"message": 'SIGBUS in "w"'}, FAILED], ("host-hardware", [1])),
            ([*retried, aborted, FAILED], ("app-exception", [1])),
        ]
    ):
        assert judge(tmp_path / str(number), [[*started(0, 0), *events]])[0][:2] == expected


def test_a_node_that_left_in_peace_does_not_speak_for_the_job(tmp_path):
    moved = event("moved", 12, node=1, ranks=[2, 3], hosts=["birch"])
    left = [*started(1, 1), moved, event("finished", 20, status=0)]
    events = [[*started(0, 0), moved, lost(2), FAILED], left]
    assert judge(tmp_path, events)[0] == ("host-hardware", [4, 5], ["cedar"])


@pytest.mark.parametrize(
    ("kind", "ranks", "message", "expected"),
    [
        (
            "exited",
            [1],
            "rank 1 on alder exited with status 0 without calling MPI_Finalize",
            ("unknown", [1]),
        ),
        ("memory", [], "too little shared memory for the snapshots", ("shm-exhausted", [])),
        ("memory", [], "cannot create shared memory: Too many open files", ("fd-limit", [])),
        ("memory", [1], "rank 1 on alder has a memory error in step 3", ("device-hardware", [1])),
        ("link", [], "the ranks have not reached each other within 60 s", ("link-setup", [])),
        ("mismatch", [0, 1], "ranks disagree: rank 1 called barrier", ("collective-mismatch", [])),
    ],
)
def test_a_faults_message_narrows_its_kind(tmp_path, kind, ranks, message, expected):
    fault = event("fault", 60, kind=kind, ranks=ranks, hosts=["alder"], message=message)
    assert judge(tmp_path, [[*started(0, 0), fault, FAILED]])[0][:2] == expected


def test_a_job_that_has_just_recovered_has_no_fault(tmp_path):
    killed = "rank 1 (pid 101) on alder was killed by SIGKILL"
    events = [*started(0, 0), event("fault", 60, kind="killed", ranks=[1], message=killed), RECOVERED]
    assert judge(tmp_path, [events], {(0, "rank-0.0.log"): [f"keel: {killed}"]})[0][0] == "none"


def test_the_terminals_text_alone(run):
    job = run("-n", 2, "--", "sh", "-c", "[ $RANK = 0 ] || exit 3; sleep 100", status=1)
    ending = [line for line in job.stderr.splitlines() if "(pid " not in line]
    held_up = "keel: rank 1 (pid 9) on n1 has kept 1 rank waiting for 60.0 s"
    assert verdict(write(job.folder / "kept", {"out": [held_up, *ending]})) == ("collective-timeout", [1])


@pytest.mark.parametrize("frames", [100, 2000])
def test_a_fault_with_deep_stacks_is_not_lost(tmp_path, frames):
    stack = {"c": ['a"b\\, [{' * 10] * frames, "python": [f"forward ({'folder/' * 14}module.py:1)"] * frames}
    fault = event("fault", 60, kind="stuck", ranks=[1], hosts=["alder"], message="stuck", stacks={"1": stack})
    judged, found = judge(tmp_path, [[*started(0, 0), fault, FAILED]])
    assert judged == ("collective-timeout", [1], ["alder"])
    assert found["evidence"][0]["text"] == "stuck"


def test_a_fault_with_too_many_ranks_for_a_line_keeps_the_first(tmp_path):
    fault = event("fault", 60, kind="node", ranks=list(range(2, 5000)), hosts=["birch"], message="lost")
    last = event("started", 0, rank=9999, pid=1, host="cedar")
    (name, ranks, _), _ = judge(tmp_path, [[*started(0, 0), last, fault, FAILED]])
    assert name == "host-hardware"
    assert len(ranks) > 2000 and ranks == list(range(2, 2 + len(ranks)))
