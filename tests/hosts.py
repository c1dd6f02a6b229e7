"""Where the nodes of a test run: on loopback, or on hosts made of namespaces."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
from dataclasses import dataclass


class Unavailable(Exception):
    """This machine lacks what a test needs."""


@dataclass(frozen=True)
class Host:
    name: str
    ipv4: str
    ipv6: str
    enter: tuple = ()
    """Put before a command, runs it on this host. The process keeps its ID and its folder."""

    @property
    def enter_from_peer(self):
        """The same on another host of the network, whose user namespace cannot be entered twice."""
        return tuple(word for word in self.enter if not word.startswith("--user="))


LOOPBACK = Host(socket.gethostname().split(".")[0], "127.0.0.1", "::1")


def find_program(name):
    if found := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return found
    raise Unavailable(f"{name} is missing; `scripts/install-packages test` installs it")


@contextlib.contextmanager
def free_ports(count):
    """The first of `count` consecutive ports, which no other test is given until the block ends.

    They lie below those that the kernel hands out. An abstract socket's name is the claim on each.
    """
    for first in random.SystemRandom().sample(range(10000, 20000), 100):
        with contextlib.ExitStack() as claims:
            try:
                for port in range(first, first + count):
                    claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0keel-test-port-{port}")
                    with socket.socket() as probe:
                        probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield first
            return
    raise Unavailable(f"found no {count} free ports in a row")


class Network(contextlib.ExitStack):
    """Hosts node0, node1... with eth0 on one bridge, which know each other's names and nothing else.

    A namespace has no name: a process holds it, and ends with this one. So even `kill -9` leaves none behind.
    """

    def __init__(self, folder, count):
        super().__init__()
        self._ip, self._nft = find_program("ip"), find_program("nft")
        self._join_user = ()
        self._hosts_file = folder / "hosts"
        self._hosts_file.touch()
        try:
            self._make_switch()
            self.hosts = [self._make_host(index) for index in range(count)]
            names = [f"{host.ipv4} {host.name}\n" for host in self.hosts]
            self._hosts_file.write_text("".join(["127.0.0.1 localhost\n", *names]))
        except BaseException:
            self.close()
            raise

    def cut(self, *nodes, percent=100, one_way=False):
        """Drop the packets between these hosts and the others, without a word to either side.

        With `one_way`, only those that they send.
        """
        ports = "{" + ", ".join(f"port{node}" for node in nodes) + "}"
        chance = f"numgen random mod 100 < {percent}" * (percent < 100)
        for inside, outside in [("iifname", "oifname"), ("oifname", "iifname")][: 1 if one_way else 2]:
            rule = f"{inside} {ports} {outside} != {ports} {chance} drop"
            self._run(self._switch, self._nft, f"add rule bridge cuts forward {rule}")

    @contextlib.contextmanager
    def delay(self, node, milliseconds):
        """Hold up what a host receives. A kernel without netem makes it queue for a slow link instead."""
        qdisc, port = (find_program("tc"), "qdisc"), ("dev", f"port{node}", "root")
        try:
            self._run(self._switch, *qdisc, "add", *port, "netem", "delay", f"{milliseconds}ms")
        except RuntimeError:
            bucket = "rate", "8mbit", "burst", "8kb", "latency", f"{milliseconds}ms"
            self._run(self._switch, *qdisc, "add", *port, "tbf", *bucket)
        try:
            yield
        finally:
            self._run(self._switch, *qdisc, "delete", *port)

    def block(self, one, other, spared_port):
        """Drop the packets between two hosts, but for those of connections to one TCP port."""
        # As sets, since nft 1.0.6 joins two plain comparisons into one that spares no packet.
        other_ports = f"tcp sport != {{0, {spared_port}}} tcp dport != {{0, {spared_port}}}"
        for a, b in (one, other), (other, one):
            rule = f"iifname port{a} oifname port{b} {other_ports} drop"
            self._run(self._switch, self._nft, f"add rule bridge cuts forward {rule}")

    def bar(self, caller, callee, spared_port=0):
        """Drop the TCP connections that one host opens to another, and not the reverse, like a firewall."""
        rule = f"iifname port{caller} oifname port{callee} tcp flags == syn tcp dport != {spared_port} drop"
        self._run(self._switch, self._nft, f"add rule bridge cuts forward {rule}")

    def add_dead_end(self, node):
        """Give a host a second interface, to which no other has a route. Returns its address."""
        address = f"198.51.100.{node + 1}"
        self._configure(
            self.hosts[node].enter,
            "link add name dead0 up type bridge",
            f"address add {address}/24 dev dead0",
        )
        return address

    def mend(self):
        self._run(self._switch, self._nft, "flush chain bridge cuts forward")

    def _make_switch(self):
        as_user = os.geteuid() != 0
        self._switch_pid = self._hold("--net", *["--user", "--map-root-user"] * as_user)
        if as_user:
            self._join_user = f"--user=/proc/{self._switch_pid}/ns/user", "--preserve-credentials"
        self._switch = self._entrance(self._switch_pid, "--net")
        chain = "add chain bridge cuts forward { type filter hook forward priority 0; }"
        try:
            self._configure(self._switch, "link add name switch up type bridge")
            self._run(self._switch, self._nft, f"add table bridge cuts; {chain}")
        except RuntimeError as error:
            raise Unavailable(f"cannot make a bridge with a filter: {error}") from None

    def _make_host(self, index):
        pid = self._hold("--net", "--uts")
        inside = self._entrance(pid, "--net", "--uts")
        with_names = "unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"'
        host = Host(
            name=f"node{index}",
            ipv4=f"192.0.2.{index + 1}",
            ipv6=f"2001:db8::{index + 1}",
            enter=(*inside, *with_names, str(self._hosts_file)),
        )
        self._configure(
            self._switch, f"link add name port{index} up master switch type veth peer name eth0 netns {pid}"
        )
        self._configure(
            inside,
            "link set dev lo up",
            f"address add {host.ipv4}/24 dev eth0",
            f"address add {host.ipv6}/64 dev eth0 nodad",
            "link set dev eth0 up",
        )
        self._run(host.enter, "hostname", host.name)
        return host

    def _hold(self, *kinds):
        owner = ["nsenter", *self._join_user] if self._join_user else []
        command = [*owner, find_program("unshare"), *kinds, "sh", "-c", "echo && exec cat"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holder = self.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            raise Unavailable(f"cannot make network namespaces: {holder.stderr.read().strip()}")
        return holder.pid

    def _entrance(self, pid, *kinds):
        return "nsenter", f"--target={pid}", *self._join_user, *kinds

    def _configure(self, entrance, *lines):
        self._run(entrance, self._ip, "-batch", "-", script="\n".join(lines))

    def _run(self, entrance, *command, script=""):
        done = subprocess.run([*entrance, *command], input=script, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"in a new namespace, {' '.join(command)} failed: {done.stderr.strip()}")
