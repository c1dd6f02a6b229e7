"""scripts/install-packages on made-up machines: a PATH that holds only stand-ins for the tools."""

import shutil
import subprocess

import pytest
from harness import ROOT

TOOLS = ["cc", "cmake", "ninja", "pkg-config", "python3"]
LOG_CALL = 'echo "${0##*/} $*"'


@pytest.fixture
def install(tmp_path):
    def install_on(tools, user=0, group="build"):
        for name in ("bash", "env", "install", "rm"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, body in (dict.fromkeys(TOOLS, "") | {"id": f"echo {user}"} | tools).items():
            if body is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        command = [ROOT / "scripts" / "install-packages", group]
        env = {"PATH": tmp_path, "DPKG_ROOT": tmp_path}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return install_on


def test_a_complete_machine_is_left_alone(install):
    result = install({"apt-get": LOG_CALL})
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(("user", "runner"), [(0, "apt-get"), (1000, "sudo")])
def test_only_what_is_missing_is_installed(install, user, runner):
    tools = {"ninja": None, "pkg-config": '[ "$2" != jansson ]', "apt-get": LOG_CALL, "sudo": LOG_CALL}
    result = install(tools, user)
    last = result.stdout.splitlines()[-1]
    assert result.returncode == 0
    assert last.startswith(runner) and last.endswith("--no-install-recommends ninja-build libjansson-dev")


@pytest.mark.parametrize(
    ("tools", "user", "advice"),
    [
        ({}, 0, "equivalents of these Debian packages: cmake"),
        ({"apt-get": ""}, 1000, "no sudo. As root, run: apt-get update && apt-get install cmake"),
        ({"apt-get": "exit 100"}, 0, "failed. As root, run: apt-get update && apt-get install cmake"),
    ],
)
def test_what_cannot_be_installed_is_named(install, tools, user, advice):
    result = install(tools | {"cmake": None}, user)
    assert result.returncode == 1 and advice in result.stderr


def test_no_service_is_started_now_or_at_boot(install, tmp_path):
    policy = tmp_path / "usr/sbin/policy-rc.d"
    policy.parent.mkdir(parents=True)
    ask = f'for name in munge slurmd ssh; do {policy} $name start; echo "$name $?"; done'
    result = install({"apt-get": ask, "update-rc.d": LOG_CALL}, group="test")
    assert result.returncode == 0 and "munge 101\nslurmd 101\nssh 0\n" in result.stdout
    assert all(f"update-rc.d {name} disable" in result.stdout for name in ("munge", "slurmctld", "slurmd"))
    assert not policy.exists()


def test_an_unknown_group_is_refused(install):
    assert install({}, group="tset").returncode == 2
