"""HCCL_DFS_CONFIG, HCCL_EXEC_TIMEOUT and HCCL_CONNECT_TIMEOUT: how they are read, and what each changes."""

import re

import pytest
from harness import PROGRAMS
from results import faults, results
from test_config import keel, refusal, settings

FAULTY = PROGRAMS / "faulty"
DFS = "HCCL_DFS_CONFIG"
KEYS = "connect-probe", "fault-spreading", "stuck-detection", "mismatch-check", "task-monitor"
RANKS = 4
AVERAGE = "all-reduce (average) of 200003 float32"


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.fixture
def launch(start, cluster):
    """Four ranks, on one node or on three. Returns the job, and its last agent."""

    def launch_job(nodes, config, *args):
        if nodes == 1:
            return (job := start("-n", RANKS, *args, env={DFS: config})), job
        return (job := cluster([1, 2, 1], *args, env={DFS: config})), job[2]

    return launch_job


def texts(job, pattern):
    return [path.read_text() for path in sorted((job.folder / "logs").rglob(pattern))]


def logged(job, text):
    """The rank and the message of each such line in Keel's log."""
    lines = re.findall(r"^\S+ \w+ \S+ rank (\d+): (.*)\n", "".join(texts(job, "ttp_log*")), re.MULTILINE)
    return [(int(rank), message) for rank, message in lines if text in message]


@pytest.mark.parametrize(
    "text, values",
    [
        (" ", [20, True, True, "on", 0]),
        (
            "connection_fault_detection_time:30,cluster_heartbeat:on,stuck_detection:on,"
            "inconsistent_check:off,task_monitor_interval:0",
            [30, True, True, "off", 0],
        ),
        (
            '" Cluster_Heartbeat : OFF ,\r\n inconsistent_check:First, task_monitor_interval:7200000,"\r\n',
            [20, False, True, "first", 7200],
        ),
        ("'stuck_detection:off','connection_fault_detection_time':'0'", [0, True, False, "on", 0]),
        ("task_monitor_interval:5,task_exception:off,task_monitor_interval:1", [20, True, True, "on", 0.001]),
    ],
)
def test_the_list_as_people_write_it(text, values):
    found = settings(env={DFS: text})
    assert [found[name]["value"] for name in KEYS] == values


def test_keels_own_spellings_come_first_and_the_table_shows_the_origin():
    env = {DFS: "stuck_detection:off,cluster_heartbeat:off,task_monitor_interval:250"}
    output = keel("config", "--stuck-detection", env=env | {"KEEL_FAULT_SPREADING": "on"}).stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["stuck-detection", "on", "--stuck-detection"] in rows
    assert ["fault-spreading", "on", "KEEL_FAULT_SPREADING"] in rows
    assert ["task-monitor", "250ms", f"{DFS}:task_monitor_interval"] in rows


@pytest.mark.parametrize("text, value", [("0", "never"), ("'1836'\r", 1836), ("2147483647", 2147483647)])
def test_exec_timeout_is_stuck_after(text, value):
    assert settings(env={"HCCL_EXEC_TIMEOUT": text})["stuck-after"]["value"] == value


def test_connect_timeout_bounds_the_wait_for_ranks_and_for_nodes():
    found = settings(env={"HCCL_CONNECT_TIMEOUT": 7200})
    assert found["connect-timeout"]["value"] == found["join-timeout"]["value"] == 7200


@pytest.mark.parametrize(
    "name, texts, allowed",
    [
        (f"{DFS}:connection_fault_detection_time", ["19", "7201", "-1", "30s", ""], "0 or 20 to 7200"),
        (f"{DFS}:cluster_heartbeat", ["maybe", "", "on;stuck_detection:off"], "off or on"),
        (f"{DFS}:stuck_detection", ["first"], "off or on"),
        (f"{DFS}:inconsistent_check", ["last"], "on, off or first"),
        (f"{DFS}:task_monitor_interval", ["7200001", "0.5", "1 0"], "0 to 7200000, in whole ms"),
        ("HCCL_EXEC_TIMEOUT", ["-1", "2147483648", "never"], "0 to 2147483647, in whole seconds"),
        ("HCCL_CONNECT_TIMEOUT", ["0", "119", "7201"], "120 to 7200"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, texts, allowed):
    variable, _, key = name.partition(":")
    for text in texts:
        said = refusal("run", "true", env={variable: f"{key}:{text}" if key else text})
        assert f'bad value "{text}" for {name}: expected' in said and allowed in said


def test_an_item_without_a_value_is_refused():
    assert f'"stuck_detection=off" in {DFS}' in refusal("config", env={DFS: "stuck_detection=off"})


def test_an_unknown_key_draws_a_warning():
    result = keel("config", env={DFS: "stuck_detecton:off,colour:red"})
    near, far = result.stderr.splitlines()
    assert result.returncode == 0 and near.endswith('"stuck_detecton"; did you mean stuck_detection?')
    assert '"colour"; its keys are' in far and far.endswith("inconsistent_check, task_monitor_interval")


def test_connection_fault_detection_time_gives_time_to_find_the_cause(start):
    args = "-n", 3, "--connect-timeout", "500ms", "--on-fault", "exit", FAULTY, 1, "2:start:0:hang"
    seeking, hasty = (start(*args, env={DFS: f"connection_fault_detection_time:{time}"}) for time in (20, 0))
    assert faults(seeking.finish(1)) == [("absent", [2])] and faults(hasty.finish(1)) == [("link", [])]


def test_stuck_detection_and_exec_timeout(start):
    """The job that is started last, and replaces its rank, shows how long to wait."""
    args = "-n", 3, FAULTY, 4, "1:update:2:wait"
    blind = start(*args, env={"HCCL_EXEC_TIMEOUT": 1, DFS: "stuck_detection:off"})
    patient = start("--suspect-after", "200ms", *args, env={"HCCL_EXEC_TIMEOUT": 0})
    blind.wait_output("wait at update")
    patient.wait_event("suspect")
    strict = start(*args, env={"HCCL_EXEC_TIMEOUT": 1, DFS: "stuck_detection:on"})
    assert faults(strict.finish()) == [("stuck", [1])]
    for job in blind, patient:
        (job.folder / "go").touch()
        assert not faults(job.finish())
    assert not blind.events("suspect")


@pytest.mark.parametrize("nodes", [1, 3])
def test_cluster_heartbeat_takes_each_root_to_every_rank(launch, nodes):
    # A rank that is between two steps gets no error. By the collective, the culprit has heard from another.
    plan = "1:collective:2:kill", "3:collective:4:abort"
    job, agent = launch(nodes, "cluster_heartbeat:on", FAULTY, 6, *plan)
    job.finish()
    assert faults(agent) == [("killed", [1]), ("killed", [3])]
    for fault in agent.events("fault"):
        root, others = fault["message"], sorted(set(range(RANKS)) - set(fault["ranks"]))
        assert sorted(rank for rank, _ in logged(job, root)) == others
        assert (
            sum(text.count(f"keel: a fault in the job: {root}\n") for text in texts(job, "rank-*")) == RANKS
        )
        assert f"is interrupted: this step is abandoned: {root}\n" in job.stdout
    assert "another rank failed" not in job.stdout


def test_the_error_that_ends_a_rank_names_the_root_and_no_fault_that_is_over(run):
    outlives_sigterm = "sh", "-c", 'trap "" TERM; exec "$@"', "sh", FAULTY
    job = run("-n", 3, "--max-restarts", 1, *outlives_sigterm, 6, "1:step:2:kill", "2:step:4:kill", status=75)
    assert job.stdout.count(f"the job is being ended: {job.events('fault')[1]['message']}\n") == 2


def test_without_cluster_heartbeat_only_the_agents_know(launch):
    job, agent = launch(3, "cluster_heartbeat:off", FAULTY, 4, "1:collective:2:kill")
    assert results(job.finish(), RANKS) and faults(agent) == [("killed", [1])]
    assert "is interrupted: another rank failed" in job.stdout
    assert "SIGKILL" not in "".join(texts(job, "rank-*")) and not logged(job, "SIGKILL")


@pytest.mark.parametrize("nodes", [1, soak(3)])
@pytest.mark.parametrize(
    "check, acts, called, others",
    [
        ("on", ["barrier"], "barrier", AVERAGE),
        ("on", ["count"], "all-reduce (average) of 200002 float32", AVERAGE),
        ("on", ["type"], "all-reduce (average) of 200003 int32", AVERAGE),
        ("first", ["reduction"], "all-reduce (sum) of 200003 float32", AVERAGE),
        ("on", ["root-1", "root-0"], "broadcast of 200003 float32 with root 1", "broadcast .* with root 0"),
        # What would overrun a buffer or a message is refused even so. Sums of float16 travel as float32.
        ("off", ["count"], "all-reduce (average) of 200002 float32", AVERAGE),
        ("off", ["float16", "int16"], "all-reduce (sum) of 200003 float16", "all-reduce .* int16"),
        ("off", ["barrier"], "barrier", AVERAGE),
        ("off", ["int16"], "all-reduce (sum) of 200003 int16", AVERAGE),
        ("off", ["root-1", "root-0"], "broadcast of 200003 float32 with root 1", "broadcast .* root 0"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else value.partition(" ")[0],
)
def test_inconsistent_check_blames_the_minority(launch, nodes, check, acts, called, others):
    plan = [f"0:collective:2:{acts[0]}", *(f"*:collective:2:{act}" for act in acts[1:])]
    job, agent = launch(nodes, f"inconsistent_check:{check}", FAULTY, 4, *plan)
    job.finish(1)
    assert faults(agent) == [("mismatch", [0])] and len(agent.events("started")) == RANKS
    message = agent.events("fault")[0]["message"]
    blamed, _, rest = message.partition(", but rank 1 called ")
    assert blamed == f"ranks disagree: rank 0 called {called}" and (rest == others or re.match(others, rest))
    assert job.stdout.count(f"got error -5: {message}\n") == RANKS, job.report()
    assert sorted(rank for rank, _ in logged(job, message)) == list(range(RANKS))


@pytest.mark.parametrize("check, act, others", [("on", "root-1", "root-0"), ("off", "float16", "int16")])
def test_a_tie_across_nodes_blames_both_sides(launch, check, act, others):
    plan = f"0:collective:2:{act}", f"2:collective:2:{act}", f"*:collective:2:{others}"
    job, agent = launch(3, f"inconsistent_check:{check}", FAULTY, 4, *plan)
    assert job.finish(1).stdout.count("got error -5") == RANKS and faults(agent) == [
        ("mismatch", [0, 1, 2, 3])
    ]


@pytest.mark.parametrize("nodes", [1, 3])
def test_without_inconsistent_check_another_type_or_reduction_passes(launch, nodes):
    job, agent = launch(
        nodes, "inconsistent_check:off", FAULTY, 4, "1:collective:2:type", "2:collective:3:reduction"
    )
    assert results(job.finish(), RANKS) and not faults(agent)
    assert "type at collective 2" in job.stdout and "reduction at collective 3" in job.stdout


@pytest.mark.parametrize("nodes", [1, soak(3)])
def test_task_monitor_interval_logs_each_interval(launch, nodes):
    args = FAULTY, 4, "1:collective:2:wait"
    quiet, _ = launch(1, "task_monitor_interval:0", *args)
    quiet.wait_output("wait at")
    job, _ = launch(nodes, "task_monitor_interval:100", *args)
    line = rf"StreamTaskMonitor: rank 0 has spent (\S+) (m?s) on {re.escape(AVERAGE)} in step 2, "
    line += "in a group of 4, and waits for rank 1"

    def elapsed_ms():
        found = [re.fullmatch(line, message) for _, message in logged(job, "StreamTaskMonitor")]
        return [float(match[1]) * (1000 if match[2] == "s" else 1) for match in found if match]

    job.wait_for(lambda: len(elapsed_ms()) >= 3, "three lines of the monitor")
    for each in quiet, job:
        (each.folder / "go").touch()
        assert results(each.finish(), RANKS)
    assert all(elapsed >= 100 * count for count, elapsed in enumerate(elapsed_ms(), 1))
    assert not logged(quiet, "StreamTaskMonitor")
