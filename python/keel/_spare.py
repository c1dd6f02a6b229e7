"""The warm spare: does a script's slow imports once, then forks each of the job's ranks.

It never begins the script, whose first lines may read RANK, and imports only what is known not to care.
The agent's side is src/agent/spare.c.
"""

import atexit
import fcntl
import gc
import importlib
import importlib.machinery
import os
import runpy
import signal
import socket
import sys
import types
from pathlib import Path

from keel import _lib, _survey


def _warm_torch() -> None:
    import torch

    import keel.torch  # noqa: F401

    # The first optimizer imports the compiler, which takes longer than torch itself. Nothing here may start
    # a thread pool or ask for a GPU: neither survives a fork.
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])


def _warm(survey: _survey.Survey, preload: list[str]) -> bool:
    for name, value, overrides in survey.variables:
        if overrides or name not in os.environ:
            os.environ[name] = value
    try:
        _lib.library()
        if "torch" in survey.packages:
            _warm_torch()
        for module in preload:
            importlib.import_module(module)
    except Exception as error:
        print(f"keel: no warm spare, so recoveries will be slow: {error!r}", file=sys.stderr)
        return False
    # Otherwise each rank's first collection would touch, and so copy, every page of the imports.
    # They thaw at exit, or extension modules report leaks.
    gc.freeze()
    atexit.register(gc.unfreeze)
    return True


def _fork_rank(agent: socket.socket, loops: bool) -> bool:
    """Returns True in the new rank. Its parent exits at once, which makes it the agent's own child."""
    sys.stdout.flush()
    sys.stderr.flush()
    if go_between := os.fork():
        if os.waitpid(go_between, 0)[1] != 0:
            os._exit(1)
        return False
    try:
        if (rank := os.fork()) == 0:
            return True
        agent.send(f"{rank} {loops:d}".encode())
    except OSError:
        os._exit(1)
    os._exit(0)


def _tie_to_agent(lifeline: int) -> None:
    """Have the kernel kill this process group when the agent's end of the pipe closes."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    os._exit(1)


def _become_rank(variables: bytes, stdout: int, stderr: int, lifeline: int) -> None:
    os.setsid()
    _tie_to_agent(lifeline)
    for source, target in (stdout, 1), (stderr, 2):
        os.dup2(source, target)
        os.close(source)
    for variable in variables.split(b"\0")[:-1]:
        name, _, value = variable.partition(b"=")
        os.environb[name] = value
    # A cold start seeds these at random. Python's own generator does so at every fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _serve(agent: socket.socket, loops: bool) -> None:
    """Returns in each new rank, and never in the spare."""
    while True:
        variables, fds, _, _ = socket.recv_fds(agent, 4096, 3)
        if not variables:
            os._exit(0)
        if _fork_rank(agent, loops):
            agent.close()
            _become_rank(variables, *fds)
            return
        for fd in fds:
            os.close(fd)


def _run(words: list[str]) -> None:
    """Run the script as `python` would. Unlike runpy.run_path, this leaves its module in place for atexit."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-m":
        sys.argv = [words[0], *words[2:]]
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        return
    sys.argv = words
    main.__file__ = path = os.path.abspath(words[0])
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__builtins__=sys.modules["builtins"], __cached__=None)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _report(error: BaseException) -> None:
    """Print a traceback that begins in the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def main() -> None:
    number, preload_list, *words = sys.argv[1:]
    preload = [name.strip() for name in preload_list.split(",") if name.strip()]
    is_module = words[0] == "-m"
    if not is_module and not os.path.isfile(words[0]):
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.getcwd() if is_module else str(Path(words[0]).resolve().parent))
    survey = _survey.of_module(words[1]) if is_module else _survey.of_script(Path(os.path.abspath(words[0])))
    if not ("keel" in survey.packages or preload) or not _warm(survey, preload):
        return
    _serve(socket.socket(fileno=int(number)), survey.loops)
    try:
        _run(words)
    except Exception as error:
        _report(error)
        sys.exit(1)
