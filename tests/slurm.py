"""A real Slurm of the test's own: munged, slurmctld and one slurmd for each node. It takes root."""

import contextlib
import os
import subprocess

from harness import clean_environment, kill_tree, wait_until
from hosts import Unavailable, find_program, free_ports

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={first.name}({first.ipv4})
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
TmpFS={folder}/%n
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
KillWait=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm(contextlib.ExitStack):
    """`hosts` maps node names to Hosts, which may all be LOOPBACK. Commands run on the first."""

    def __init__(self, folder, hosts):
        super().__init__()
        if os.geteuid() != 0:
            raise Unavailable("slurmd needs root")
        self.folder, self.hosts = folder, hosts
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._first = next(iter(hosts.values()))
        try:
            self._configure(self.enter_context(free_ports(1 + len(hosts))))
            self._start_munge()
            self._start("slurmctld", self._first, "slurmctld", "-D", "-c")
            for name, host in hosts.items():
                (folder / name).mkdir()
                self._start(name, host, "slurmd", "-D", "-N", name)
            self.wait_idle()
        except BaseException:
            self.close()
            raise
        self.callback(self.cancel_all)

    def through(self, *command):
        """What to put before `keel run`, such as through("srun", "-N3")."""
        return (
            *self._first.enter,
            "env",
            *(f"{name}={value}" for name, value in self.variables.items()),
            *command,
        )

    def ask(self, *command, env=None, cwd=None):
        """Run one of Slurm's commands, and return what it printed."""
        words = [str(word) for word in self.through(*command)]
        done = subprocess.run(words, env=clean_environment(env), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}\n{self.report()}"
        return done.stdout.strip()

    def wait_idle(self):
        query, idle = self.through("sinfo", "-h", "-o", "%D %t"), f"{len(self.hosts)} idle\n"
        self.wait_for(
            lambda: subprocess.run(query, capture_output=True, text=True).stdout == idle, "idle nodes"
        )

    def cancel_all(self):
        """Step daemons outlive their slurmd, so jobs must end first."""
        self.ask("scancel", "--partition=all")
        self.wait_for(lambda: not self.ask("squeue", "-h"), "end of Slurm's jobs")

    def wait_for(self, condition, what):
        return wait_until(condition, what, self.report)

    def report(self):
        return "\n".join(f"--- {log.name}\n{log.read_text()[-600:]}" for log in self.folder.glob("*.out"))

    def _configure(self, port):
        nodes = "".join(
            f"NodeName={name} NodeHostname={host.name} NodeAddr={host.ipv4} Port={own_port} CPUs=4\n"
            for own_port, (name, host) in enumerate(self.hosts.items(), port + 1)
        )
        text = CONFIGURATION.format(first=self._first, port=port, folder=self.folder)
        (self.folder / "slurm.conf").write_text(nodes + text)
        # slurmd always loads a cgroup plugin. This one touches nothing.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

    def _start_munge(self):
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", self._first, "munged", "-F", "-f", f"--socket={self.folder}/munge.sock", *files)
        self.wait_for((self.folder / "munge.sock").exists, "socket of munged")

    def _start(self, name, host, program, *flags):
        command, env = [*host.enter, find_program(program), *flags], clean_environment(self.variables)
        with open(self.folder / f"{name}.out", "wb") as log:
            daemon = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.callback(daemon.wait)
        self.callback(kill_tree, daemon.pid)
