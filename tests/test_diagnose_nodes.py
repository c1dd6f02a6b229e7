"""Keel's own logs of a job on several nodes, where every node's events repeat the job's."""

import json
from datetime import UTC

from diagnosing import START, diagnose, kernel, write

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
    verdict, found = judge(tmp_path, events, {(2, "rank-4.0.log"): ["step 7 loss 0.5"]})
    assert verdict == ("host-hardware", [4, 5], ["cedar"])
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
