"""Settings and usage errors, as a user meets them on the command line."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import KEEL, ROOT, clean_environment


def keel(*args, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([KEEL, *args], env=clean_environment(env), text=True, **options)


def settings(*args, env=None, **options):
    result = keel("config", "--json", *args, env=env, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def value_and_source(name, *args, env=None):
    setting = settings(*args, env=env)[name]
    return setting["value"], setting["source"]


def refusal(*args, env=None):
    result = keel(*args, env=env)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert re.fullmatch(r"keel: .+\n", result.stderr)
    return result.stderr


def test_defaults():
    found = settings()
    expected = {
        "nproc-per-node": 1,
        "master-addr": "127.0.0.1",
        "master-port": "auto",
        "max-restarts": "auto",
        "on-fault": "recover",
        "shutdown-timeout": 10,
        "record-limit": 256 << 20,
        "warm-spare": True,
        "log-dir": "logs",
        "log-level": "INFO",
        "log-mode": "auto",
        "log-stdout": False,
    }
    assert {name: found[name]["value"] for name in expected} == expected
    assert {setting["source"] for setting in found.values()} == {"default"}


def test_the_table_shows_value_and_source():
    output = keel("config", "--stuck-after", "0.5", env={"TTP_LOG_PATH": "Run1"}).stdout
    rows = [line.split() for line in output.splitlines()]
    assert ["stuck-after", "500ms", "--stuck-after"] in rows
    assert ["log-dir", "Run1", "TTP_LOG_PATH"] in rows
    assert [row[0] for row in rows[1:]] == list(settings())


def test_a_flag_beats_keel_variables_which_beat_the_others():
    env = {"KEEL_MASTER_PORT": 2001, "PET_MASTER_PORT": 2002, "MASTER_PORT": 2003}
    assert value_and_source("master-port", "--master-port=2000", env=env) == (2000, "--master-port")
    for name, port in list(env.items()):
        assert value_and_source("master-port", env=env) == (port, name)
        env[name] = ""
    assert value_and_source("master-port", env=env) == ("auto", "default")


def test_every_listed_spelling_works():
    for name, setting in settings().items():
        value = setting["default"] or {"local-ranks-filter": "1", "mpi-conf": os.devnull}.get(name, "word")
        env = {f"KEEL_TLS_{part}": "f" for part in ("CERT", "KEY", "CA")} if name.startswith("tls-") else {}
        for variable in setting["variables"]:
            text = "120" if f"; {variable.rpartition(':')[2]} is " in setting["range"] else value
            listed, _, key = variable.partition(":")
            assert value_and_source(name, env=env | {listed: f"{key}:{text}" if key else text})[1] == variable
        for flag in setting["flags"]:
            words = [flag] if isinstance(setting["value"], bool) else [flag, value]
            assert value_and_source(name, *words, env=env)[1] == flag


@pytest.mark.parametrize(
    "flags", ["-n 4", "-n4", "-n=4", "--nproc 4", "--nproc_per_node=4", "-n 2 --nproc-per-node 4"]
)
def test_ways_to_give_the_rank_count(flags):
    assert settings(*flags.split())["nproc-per-node"]["value"] == 4


def test_ranks_by_processor():
    usable = os.sched_getaffinity(0)
    assert value_and_source("nproc-per-node", "-n", "auto")[0] == len(usable)
    pinned = settings("-n", "CPU", preexec_fn=lambda: os.sched_setaffinity(0, {min(usable)}))
    assert pinned["nproc-per-node"]["value"] == 1
    gpus = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"}
    assert value_and_source("nproc-per-node", "-n", "gpu", env=gpus)[0] == 3
    assert "if a GPU is visible" in refusal("config", "-n", "gpu", env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("TTP_LOG_LEVEL", ' "debug"\r\n', "log-level", "DEBUG"),
        ("TTP_LOG_MODE", "only_one", "log-mode", "ONLY_ONE"),
        ("TTP_LOG_MODE", "anything", "log-mode", "PER_PROC"),
        ("TTP_LOG_PATH", "there", "log-mode", "PER_PROC"),
        ("TTP_LOG_STDOUT", "1\r", "log-stdout", True),
        ("TTP_LOG_PATH", "'My Logs/Día' ", "log-dir", "My Logs/Día"),
        ("TTP_LOG_PATH", "caf\udce9", "log-dir", "caf?"),
        ("TTP_LOG_PATH", ' "" ', "log-dir", "logs"),
        ("MASTER_ADDR", "node-1.example.org", "master-addr", "node-1.example.org"),
        ("MASTER_ADDR", "[::1]", "master-addr", "::1"),
        ("MASTER_PORT", "1024", "master-port", 1024),
        ("MASTER_PORT", "' 65535 '", "master-port", 65535),
        ("PYTHON_EXEC", "/opt/Py/python", "python", "/opt/Py/python"),
        ("PET_NNODES", "1:1", "nnodes", 1),
        ("PET_NNODES", "3 : 3", "nnodes", 3),
        ("JOB_COMPLETION_INDEX", "5", "node-rank", 0),
        ("TTP_ACCLINK_CHECK_PERIOD_HOURS", '"720"\r', "cert-check-period", 720 * 3600),
        ("TTP_ACCLINK_CERT_CHECK_AHEAD_DAYS", "7", "cert-warn-ahead", 7 * 86400),
        ("KEEL_CERT_CHECK_PERIOD", "50ms", "cert-check-period", 0.05),
        ("KEEL_HEALTH_CHECK", "'my check' 'a b'\r\n", "health-check", "'my check' 'a b'"),
        ("COMEX_OFI_PROVIDER", "'tcp;ofi_rxm'", "ofi-provider", "tcp;ofi_rxm"),
        ("COMEX_OFI_PROGRESS_THREAD", "0", "ofi-progress-thread", False),
        ("KEEL_WARM_SPARE", "False", "warm-spare", False),
        ("KEEL_STUCK_AFTER", "30 M", "stuck-after", 1800),
        ("KEEL_STUCK_AFTER", "500ms", "stuck-after", 0.5),
        ("KEEL_MEMORY_LIMIT", "64m", "memory-limit", 64 << 20),
        ("KEEL_MEMORY_LIMIT", "1.5GB", "memory-limit", 1_500_000_000),
        ("KEEL_PRELOAD", "PIL.Image , scipy,", "preload", "PIL.Image,scipy"),
    ],
)
def test_values_as_people_write_them(variable, text, name, value):
    assert value_and_source(name, env={variable: text})[0] == value


@pytest.mark.parametrize(
    ("source", "text", "allowed"),
    [
        ("MASTER_PORT", "1023", "1024 to 65535"),
        ("MASTER_PORT", "65536", "1024 to 65535"),
        ("MASTER_ADDR", "10.0.0.256", "IP address"),
        ("MASTER_ADDR", "node:29500", "host name"),
        ("TTP_LOG_LEVEL", "LOUD", "DEBUG, INFO, WARNING or ERROR"),
        ("TTP_LOG_STDOUT", "2", "0 or 1"),
        ("KEEL_LOG_MODE", "anything", "PER_PROC, ONLY_ONE or auto"),
        ("-n", "0", "1 to 1024"),
        ("-n", "-1", "1 to 1024"),
        ("-n", "18446744073709551620", "1 to 1024"),
        ("--nnodes", "65537", "1 to 65536"),
        ("--nnodes", "1:4", "does not grow or shrink"),
        ("--node-timeout", "99ms", "100ms to 1d"),
        ("--local-addr", "node:1", "host name"),
        ("TTP_RETRY_TIMES", "0", "1 to 300"),
        ("TTP_RETRY_TIMES", "301", "1 to 300"),
        ("TTP_ACCLINK_CHECK_PERIOD_HOURS", "23", "24 to 720, in whole hours"),
        ("TTP_ACCLINK_CHECK_PERIOD_HOURS", "721", "24 to 720"),
        ("TTP_ACCLINK_CHECK_PERIOD_HOURS", "48s", "24 to 720"),
        ("TTP_ACCLINK_CERT_CHECK_AHEAD_DAYS", "6", "7 to 180, in whole days"),
        ("TTP_ACCLINK_CERT_CHECK_AHEAD_DAYS", "181", "7 to 180"),
        ("COMEX_OFI_CQ_ENTRIES_COUNT", "1025", "1 to 1024"),
        ("COMEX_OFI_LOG_LEVEL", "5", "0 to 4"),
        ("--snapshot-every", "auto", "1 to 1000000000"),
        ("--stuck-after", "soon", "1ms to 36500d, never, or auto"),
        ("--record-limit", "16777216TiB", "0 to 1TiB"),
        ("--on-fault", "retry", "recover, dump or exit"),
        ("--log-dir", "", "a path"),
        ("--tee", "4", "0 to 3"),
        ("--redirects", "0:1,1", "0 to 3"),
        ("--local-ranks-filter", "1 2", "between commas"),
        ("--preload", "numpy;scipy", "between commas"),
        ("--rdzv-endpoint", "localhost:80", "1024 to 65535"),
    ],
)
def test_a_bad_value_is_named_with_its_source_and_range(source, text, allowed):
    flags, env = ([source, text], {}) if source.startswith("-") else ([], {source: text})
    message = refusal("run", *flags, "--", "true", env=env)
    assert f'"{text}" for {source}:' in message and allowed in message


@pytest.mark.parametrize(
    ("flags", "address", "port"),
    [
        ("--rdzv-endpoint node7:29400", "node7", 29400),
        ("--rdzv-endpoint node7", "node7", "auto"),
        ("--rdzv-endpoint localhost:0", "localhost", "auto"),
        ("--rdzv-endpoint [::1]:29400", "::1", 29400),
        ("--rdzv-endpoint ::1", "::1", "auto"),
        ("--master-port 3000 --rdzv-endpoint node7:29400", "node7", 3000),
        ("--rdzv-endpoint node7:29400 --master-addr node8", "node8", 29400),
    ],
)
def test_the_endpoint_supplies_what_is_not_given(flags, address, port):
    found = settings(*flags.split())
    assert (found["master-addr"]["value"], found["master-port"]["value"]) == (address, port)


def test_several_nodes_have_fixed_ports():
    for flags, ports in [("", [29500, 29501]), ("--master-port 3000", [3000, 3001])]:
        found = settings("--nnodes=2", *flags.split())
        assert [found[name]["value"] for name in ("master-port", "control-port")] == ports


def test_an_indexed_job_supplies_the_node_rank():
    env = {"JOB_COMPLETION_INDEX": 2}
    assert value_and_source("node-rank", "--nnodes=3", env=env) == (2, "JOB_COMPLETION_INDEX")
    assert "from JOB_COMPLETION_INDEX" in refusal("config", "--nnodes=2", env=env)


def test_the_warning_comes_at_least_one_check_ahead():
    env = {"TTP_ACCLINK_CHECK_PERIOD_HOURS": 169, "TTP_ACCLINK_CERT_CHECK_AHEAD_DAYS": 7}
    message = refusal("config", env=env)
    assert all(name in message for name in env)


@pytest.mark.parametrize("name", ["checkpoint-dir", "resume", "log-dir", "events", "token-file"])
def test_a_tilde_that_the_shell_has_left_is_the_home_directory(name):
    for typed, meant in {"~/a": "/home/ann/a", "~": "/home/ann", "~a": "~a", "./~": "./~"}.items():
        assert settings(f"--{name}={typed}", env={"HOME": "/home/ann"})[name]["value"] == meant


def test_the_token_is_never_shown():
    result = keel("config", "--json", env={"KEEL_TOKEN": "a-secret-of-some-length"})
    assert (result.returncode, result.stderr) == (0, "") and "a-secret" not in result.stdout


def slurm_step(**changes):
    step = {"JOB_ID": 41, "STEP_ID": 2, "STEP_NUM_NODES": 3, "STEP_NUM_TASKS": 3, "PROCID": 1}
    step |= {"STEP_NODELIST": "127.0.0.[1-3]"} | changes
    return {f"SLURM_{name}": value for name, value in step.items()}


def test_a_slurm_step_lays_out_the_job():
    found = settings(env=slurm_step())
    expected = {"nnodes": 3, "node-rank": 1, "master-addr": "127.0.0.1", "rdzv-id": "41.2"}
    assert {name: found[name]["value"] for name in expected} == expected
    assert all(found[name]["source"].startswith("SLURM_") for name in [*expected, "master-port"])
    assert value_and_source("master-addr", env=slurm_step() | {"MASTER_ADDR": "n"}) == ("n", "MASTER_ADDR")


def test_slurm_steps_that_share_a_host_do_not_meet():
    found = [settings(env=slurm_step(JOB_ID=job, STEP_ID=step)) for job in (7, 8, 2**26) for step in (0, 1)]
    ports = {one[name]["value"] for one in found for name in ("master-port", "control-port")}
    assert len(ports) == 12 and max(ports) < 32768


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ([], {"STEP_ID": "", "STEP_NUM_TASKS": ""}),
        ([], {"STEP_ID": 0xFFFFFFFA}),
        ([], {"STEP_NUM_NODES": 1, "STEP_NUM_TASKS": 1, "PROCID": 0}),
        (["--nnodes=1"], {}),
        (["--nnodes=5"], {}),
        (["--standalone"], {}),
    ],
    ids=["batch script", "salloc shell", "one task", "one node", "other count", "standalone"],
)
def test_where_slurm_has_no_say(flags, changes):
    assert settings(*flags, env=slurm_step(**changes)) == settings(*flags)


def test_several_tasks_on_a_node_must_be_asked_for():
    env = slurm_step(STEP_NUM_TASKS=6, PROCID=5)
    assert "--ntasks-per-node=1" in refusal("config", env=env)
    assert value_and_source("node-rank", "--nnodes=6", env=env)[0] == 5


LONG = "n" * 64  # too long for DNS, so the lookup fails without a query


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("[01-03,7],b-[1-2]x", "01"), ("-[9,11]x,c", "-9x"), ("r[1-2]n[05-06]", "r1n05"), ("a,b[1-2]", "a")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    env = slurm_step(STEP_NODELIST=LONG + nodes) | {"PATH": "/nonexistent"}
    assert value_and_source("master-addr", env=env) == (LONG + first, "SLURM_STEP_NODELIST")


@pytest.mark.parametrize("nodes", ["a[1-2", "a[]", ",a", ""])
def test_a_broken_slurm_list_is_named(nodes):
    assert "SLURM_STEP_NODELIST" in refusal("config", env=slurm_step(STEP_NODELIST=nodes))


def test_slurm_is_asked_for_a_node_name_that_does_not_resolve(tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\n[ "$4" = {LONG}1 ] && echo "NodeName=$4 NodeAddr=127.0.0.9 Port=1"\n')
    scontrol.chmod(0o755)
    env = slurm_step(STEP_NODELIST=f"{LONG}[1-3]") | {"PATH": tmp_path}
    assert value_and_source("master-addr", env=env) == ("127.0.0.9", "scontrol")


def test_flags_that_keel_does_not_need_change_nothing():
    flags = "--standalone --rdzv_backend c10d --rdzv-conf=a=1 --monitor-interval 5 --start-method spawn"
    assert settings(*flags.split(), "--run-path") == settings()


@pytest.mark.torch
def test_every_torchrun_flag_is_known():
    from torch.distributed.run import get_args_parser

    flags = [flag for action in get_args_parser()._actions for flag in action.option_strings]
    assert "--nproc_per_node" in flags
    assert [flag for flag in flags if "unknown flag" in keel("config", flag).stderr] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --max-restart=3 true", "unknown flag --max-restart; did you mean --max-restarts?"),
        ("run --nprocs 3 true", "did you mean --nproc?"),
        ("run -np 3 true", "unknown flag -np; did you mean --nproc?"),
        ("run -max-restarts 3 true", "unknown flag -max-restarts; did you mean --max-restarts?"),
        ("run -n0 true", 'bad value "0" for -n'),
        ("run --qqqqqq true", "`keel run --help` lists the flags"),
        ("run --numa_binding node true", "Keel does not have torchrun's --numa_binding"),
        ("run --events -- true", "--events needs a value"),
        ("run -n", "-n needs a value"),
        ("run -m --no-python true", "-m and --no-python exclude each other"),
        ("run --node-rank 1 true", "node-rank (1, from --node-rank) must be below nnodes (1, the default)"),
        ("run --nnodes 2 --spare-nodes 2 true", "spare-nodes (2, from --spare-nodes) must be below nnodes"),
        ("run --nnodes 2 --master-port 65535 true", "leaves no next port"),
        ("run --nnodes 2 --control-port 29500 true", "must differ from master-port"),
        ("run --tls-cert c --tls-ca a true", "--tls-cert needs --tls-key"),
        ("run --tls-crl r true", "--tls-crl needs --tls-cert"),
        ("run --cert-warn-ahead 6d true", "must be at least cert-check-period (7d, the default)"),
        ("run -n 4", "no command to run"),
        ("run -n 4 --", "no command to run"),
        ("config train.py", 'only flags, not "train.py"'),
        ("rnu", "did you mean `keel run`?"),
        ("train.py", "use `keel run train.py ...`"),
        ("-n 4 train.py", "use `keel run -n ...`"),
        ("--verison", "did you mean `keel --version`?"),
        ("help rnu", "did you mean `keel run`?"),
        ("diag", "did you mean `keel diagnose`?"),
        ("-V", "did you mean `keel --version`?"),
        ("ctl save", "dump saves and ends a job"),
        ("ctl stop", "`keel ctl --help` lists the others"),
        ("qqqqqq", "`keel --help` lists the commands"),
    ],
)
def test_bad_usage_gets_one_message(words, message):
    assert message in refusal(*words.split())


@pytest.mark.parametrize(
    ("variable", "warning"),
    [
        ("KEEL_LOG_LEVLE", "did you mean KEEL_LOG_LEVEL?"),
        ("KEEL_NPROC", "did you mean KEEL_NPROC_PER_NODE?"),
        ("KEEL_QQQQQQ", "`keel config` lists them"),
        ("PET_VIRTUAL_LOCAL_RANK", "Keel does not have"),
    ],
)
def test_a_variable_without_effect_draws_one_warning(variable, warning):
    result = keel("config", env={variable: 1, "KEEL_JOB_ID": "j", "KEEL_AGENT": "a", "KEEL_LIBRARY": "l"})
    (line,) = result.stderr.splitlines()
    assert result.returncode == 0 and variable in line and warning in line


@pytest.mark.parametrize("command", ["run", "config"])
def test_help_lists_every_spelling_despite_a_bad_variable(command):
    result = keel(command, "--help", env={"MASTER_PORT": "bad"})
    assert result.returncode == 0 and command in keel("--help").stdout
    for setting in settings().values():
        assert all(spelling in result.stdout for spelling in setting["flags"] + setting["variables"])


@pytest.mark.parametrize(
    "command", ["run", "status", "ctl", "export", "config", "diagnose", "parse", "trace"]
)
def test_help_takes_a_command(command):
    assert keel("help", command).stdout.startswith(f"Usage: keel {command} ")


def test_the_version_is_the_packages():
    version = re.search(r"project\(keel VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert keel("--version").stdout == f"keel {version}\n"


def test_lost_output_is_a_failure():
    with open("/dev/full", "w") as full:
        result = keel("config", "--json", stdout=full)
    assert result.returncode == 1 and "cannot write" in result.stderr


def test_the_manual_is_current(tmp_path):
    manual = (ROOT / "docs" / "settings.md").read_text()
    copy = tmp_path / "settings.md"
    copy.write_text(re.sub(r"\| `--role`.*\n", "", manual))
    assert copy.read_text() != manual
    script = ROOT / "scripts" / "settings_doc.py"
    subprocess.run([sys.executable, script, KEEL, copy], env=clean_environment(), check=True)
    assert copy.read_text() == manual, "run scripts/settings_doc.py"
    for flag in re.findall(r"--[a-z-]+", keel("run", "--help").stdout):
        assert f"`{flag}`" in manual
