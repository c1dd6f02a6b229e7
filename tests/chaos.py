"""Seeded faults on real jobs. Each must end with an unbroken run's bytes, resumed from a checkpoint or not.

Exits with 1 if a seed fails, and with 77 if the machine lacks what it takes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos_plan import WORKLOADS, Plan
from chaos_run import Run
from hosts import Unavailable, find_program

UNAVAILABLE = 77


def enter_namespaces():
    """The jobs' processes and disks then go with this process, however it ends."""
    if os.environ.pop("TEST_OWN_NAMESPACES", None):
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, lambda number, _: os._exit(128 + number))
        return
    unshare = [find_program("unshare"), "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] * (os.geteuid() != 0)
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        raise Unavailable(f"cannot make mount and process namespaces: {trial.stderr.strip()}")
    # The first process inherits the ranks of killed agents. A shell reaps them.
    command = *unshare, "sh", "-c", '"$@"; exit', "sh", sys.executable, *sys.argv
    os.execve(unshare[0], command, os.environ | {"TEST_OWN_NAMESPACES": "1"})


def play(plan):
    """Returns the tally. A failure leaves its folder."""
    folder = Path(tempfile.mkdtemp(prefix=f"keel-chaos-{plan.name}-{plan.seed}-"))
    run = Run(folder, plan)
    try:
        with run:
            run.play()
    except Unavailable:
        shutil.rmtree(folder)
        raise
    except Exception as error:
        (folder / "diary").write_text("\n".join([str(plan), *run.diary, traceback.format_exc()]))
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        replay = f"make chaos WORKLOADS={plan.name} SEED={plan.seed} SEEDS=1 ROUNDS={len(plan.rounds)}"
        print(f"{plan.name} {plan.seed} FAILED: {reason}\n  see {folder}/diary\n  replay with: {replay}")
        return run.tally + Counter({("run", "FAILED"): 1})
    shutil.rmtree(folder)
    print(f"{plan.name} {plan.seed} passed: {plan}")
    return run.tally + Counter({("run", "ended with the unbroken run's bytes"): 1})


def print_table(tallies):
    print(f"\n{'':60}", *(f"{name:>6}" for name in tallies))
    for key in sorted(sum(tallies.values(), Counter())):
        print(f"{key[0]:8}{key[1]:52}", *(f"{tally[key]:6}" for tally in tallies.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seeds", type=int, default=1, help="how many, of each workload")
    parser.add_argument("--rounds", type=int, help="of faults in each run; by default 4, or 8 with PyTorch")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    enter_namespaces()
    seeds = range(args.seed, args.seed + args.seeds)
    plans = [Plan(name, seed, args.rounds) for name in args.workloads for seed in seeds]
    tallies = {name: Counter() for name in args.workloads}
    with ThreadPoolExecutor(args.jobs) as pool:
        for plan, tally in zip(plans, pool.map(play, plans), strict=True):
            tallies[plan.name] += tally
    print_table(tallies)
    return any(tally["run", "FAILED"] for tally in tallies.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Unavailable as reason:
        print(reason, file=sys.stderr)
        sys.exit(UNAVAILABLE)
