"""Steering a running job: by `keel ctl`, and as a cluster manager does."""

import json
import re
import socket
import subprocess
from pathlib import Path

from harness import DEADLINE, KEEL, clean_environment, wait_until


def ctl(agent, *words, status=0):
    """Run `keel ctl` for the job of this agent, and return what it printed."""
    command = [KEEL, "ctl", "--job", agent.wait_event("started")["job"], *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, env=clean_environment())
    assert done.returncode == status, f"{done.stdout}{done.stderr}\n{agent.report()}"
    return done.stderr if status else done.stdout


class Manager:
    """Talks to one agent, by the protocol of docs/reference/formats.md alone."""

    def __init__(self, agent):
        pattern = rf"@(keel/\d+/{agent.wait_event('started')['job']}/\d+/{agent.process.pid})$"
        self.name = re.search(pattern, Path("/proc/net/unix").read_text(), re.MULTILINE)[1]
        self.agent, self.next, self.unread = agent, 0, []

    def ask(self, request, **fields):
        with socket.socket(socket.AF_UNIX) as desk:
            desk.settimeout(DEADLINE)
            desk.connect("\0" + self.name)
            desk.sendall(json.dumps({"version": 1, "request": request} | fields).encode() + b"\n")
            return json.loads(desk.makefile().readline())

    def order(self, strategy, **fields):
        answer = self.ask("order", strategy=strategy, **fields)
        assert answer.get("changed"), f"{answer}\n{self.agent.report()}"

    def refusal(self, strategy, **fields):
        return self.ask("order", strategy=strategy, **fields)["error"]

    def await_event(self, name):
        def find():
            if not self.unread:
                answer = self.ask("events", after=self.next)
                self.next, self.unread = answer["next"], answer["events"]
            while self.unread:
                if (event := self.unread.pop(0))["event"] == name:
                    return event
            return None

        return wait_until(find, f"{name} for the manager", self.agent.report)
