"""Local sockets: the agents' desks, and the one by which a controller finds its job."""

import contextlib
import json
import os
import re
import socket
import struct
from pathlib import Path
from typing import Any


class Refused(Exception):
    pass


def is_own(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def connect(name: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(f"\0{name}") == 0 and is_own(connection):
        return connection
    connection.close()
    return None


def controller_name(port: int) -> str:
    return f"keel-tft/{os.geteuid()}/{port}"


def names_of(job: str) -> list[str]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(
        set(re.findall(rf"@(keel/{os.geteuid()}/{re.escape(job)}/\d+/\d+)$", sockets, re.MULTILINE))
    )


def ask_one(name: str, request: str, **fields: object) -> dict[str, Any] | None:
    """None if that agent is gone."""
    line = b""
    if connection := connect(name):
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError):
            connection.sendall(json.dumps({"version": 1, "request": request, **fields}).encode() + b"\n")
            line = lines.readline()
    answer: dict[str, Any] | None = json.loads(line) if line.endswith(b"\n") else None
    if answer and "error" in answer:
        raise Refused(answer["error"])
    return answer


def ask(job: str, request: str, **fields: object) -> dict[str, Any]:
    for name in names_of(job):
        if answer := ask_one(name, request, **fields):
            return answer
    raise Refused(f"job {job} has no agent on this machine")
