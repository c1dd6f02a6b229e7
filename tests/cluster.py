"""A job of several nodes, each a `keel run` of its own, and the ways in which a node is lost."""

import contextlib
import secrets
import signal
from collections import Counter

from harness import Job, freeze_tree, kill_tree, signal_each, wait_until
from hosts import LOOPBACK, free_ports


class Cluster(contextlib.ExitStack):
    """`ranks` has each node's -n, the spare nodes' too. `args` are further flags and the command.

    `master` is the attribute of node 0's Host that --master-addr gives. All agents work in `folder`, as on a
    shared file system, and each has its output and events in a folder below it. `job[node]` is the Job of
    the node's newest agent.
    """

    def __init__(self, folder, ranks, *args, spares=0, network=None, master="ipv4", env=None):
        super().__init__()
        self.folder, self.ranks, self.network = folder, list(ranks), network
        self.world = sum(self.ranks[: len(ranks) - spares])
        self.hosts = network.hosts if network else [LOOPBACK] * len(ranks)
        self.master_port = self.enter_context(free_ports(2))
        self.control_port = self.master_port + 1
        self.env = {"KEEL_TOKEN": secrets.token_hex(16)} | (env or {})
        self.agents = []
        self._flags = ["--nnodes", len(ranks), *["--spare-nodes", spares] * (spares > 0)]
        self._flags += ["--master-addr", getattr(self.hosts[0], master), "--master-port", self.master_port]
        self._args = args
        self._members, self._commands, self._frozen = {}, {}, {}
        self._seen = Counter()
        folder.mkdir()

    def __getitem__(self, node):
        return self._members[node]

    def nodes(self):
        """Those that have been started, and neither killed nor frozen."""
        return sorted(self._members.keys() - self._frozen.keys())

    def ranks_of(self, node):
        """The ranks that a node has at the start."""
        first = sum(self.ranks[:node])
        return list(range(first, first + self.ranks[node]))

    def start_outsider(self, node, *flags, env=None, **popen):
        """Start an agent on the node's host, with `flags` last. The waits of this class pass over it."""
        args = ["-n", self.ranks[node], "--node-rank", node, *self._flags]
        args += [*self._args[: self._command_at()], *flags, *self._args[self._command_at() :]]
        folder = self.folder / f"agent{len(self.agents)}-node{node}"
        agent = Job(
            folder, args, self.env | (env or {}), through=self.hosts[node].enter, cwd=self.folder, **popen
        )
        self.agents.append(agent)
        self.callback(self._end, agent)
        return agent

    def start(self, node, *flags, env=None, **popen):
        self._commands[node] = flags, env
        self._members[node] = self.start_outsider(node, *flags, env=env, **popen)
        return self[node]

    def start_again(self, node):
        flags, env = self._commands[node]
        return self.start(node, *flags, env=env)

    def kill(self, *nodes):
        """Kill the agents and all that they started, at one instant. Their peers see connections close."""
        agents = [self.leave(node) for node in nodes]
        kill_tree(*(agent.process.pid for agent in agents))
        for node, agent in zip(nodes, agents, strict=True):
            self._frozen.pop(node, None)
            agent.close()

    def leave(self, node):
        """Expect no more of this node what the others do, and return its agent."""
        return self._members.pop(node)

    def freeze(self, node):
        """Silence a node: its processes stop, and its connections stay open."""
        self._frozen[node] = freeze_tree(self[node].process.pid)

    def thaw(self, node):
        signal_each(reversed(self._frozen.pop(node)), signal.SIGCONT)

    def pids(self):
        """The newest process of each rank."""
        started = [event for agent in self.agents for event in agent.events("started")]
        return {event["rank"]: event["pid"] for event in sorted(started, key=lambda event: event["time"])}

    @property
    def stdout(self):
        return "".join(agent.stdout for agent in self.agents)

    @property
    def stderr(self):
        return "".join(agent.stderr for agent in self.agents)

    def report(self):
        return "\n".join(
            f"====== {agent.folder.name}, status {agent.process.poll()}\n{agent.report()}"
            for agent in self.agents
        )

    def wait_for(self, condition, what):
        def met():
            ended = all(self[node].process.poll() is not None for node in self.nodes())
            result = condition()
            assert result or not ended, f"the job ended without {what}\n{self.report()}"
            return result

        return wait_until(met, what, self.report)

    def wait_output(self, text, count=1):
        self.wait_for(lambda: self.stdout.count(text) >= count, f"output {text!r}")

    def next_event(self, name, nodes=None, **fields):
        """Wait until each node has written such an event, and return the first node's.

        A node's events are read in order: the next call looks only at what follows this event.
        """
        nodes = self.nodes() if nodes is None else nodes
        found = [self._next_event(node, {"event": name} | fields) for node in nodes]
        return found[0]

    def finish(self, status=0):
        """All agents must exit alike, and say so in their last event."""
        agents = [self[node] for node in self.nodes()]
        self.wait_for(lambda: all(agent.process.poll() is not None for agent in agents), "end of the job")
        assert [agent.process.returncode for agent in agents] == [status] * len(agents), self.report()
        for agent in agents:
            for last in agent.finish(status).events()[-1:]:
                assert (last["event"], last.get("status")) == ("finished", status), self.report()
        return self

    def _next_event(self, node, wanted):
        agent = self[node]

        def find():
            ended = agent.process.poll() is not None
            for place, event in list(enumerate(agent.events()))[self._seen[agent] :]:
                if wanted.items() <= event.items():
                    self._seen[agent] = place + 1
                    return event
            assert not ended, f"node {node} ended without {wanted}\n{self.report()}"
            return None

        return wait_until(find, f"{wanted} on node {node}", self.report)

    def _command_at(self):
        """A node's own flags go before a "--" if there is one, so that they override the job's."""
        return self._args.index("--") if "--" in self._args else 0

    @staticmethod
    def _end(agent):
        if agent.process.poll() is None:
            kill_tree(agent.process.pid)
        agent.close()
