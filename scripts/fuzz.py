"""Run the fuzz targets of a build, one after another.

What they learn is kept in BUILD/corpus for the next run. An input that fails goes to BUILD/findings.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEEDS = ROOT / "tests/fuzz/seeds"

# The strings of these files are a target's dictionary.
SOURCES = {
    "agent": "agent/[cdmn]*.c",
    "checkpoint": "checkpoint/*.c",
    "control": "../tests/fuzz/control/*.c",
    "link": "link/stream.c",
    "logs": "diagnose/*.c",
    "mpi_conf": "base/*mpi*.c",
    "one_sided": "rma/server.c",
    "pmi": "pmi/pmi1.c",
    "rules": "diagnose/[cru]*[es].c",
    "settings": "base/[sq]*.c",
}


def words(target: str) -> set[str]:
    text = "".join(file.read_text() for file in (ROOT / "src").glob(SOURCES[target]))
    found = re.findall(r'"((?:[^"\\\n]|\\.)*)"', text)
    plain = {word for word in found if re.fullmatch(r"[ -$&-\[\]-~]{2,40}", word) and not word.endswith(".h")}
    return plain | {"\\x0a==> "}


def log_samples() -> Iterator[bytes]:
    """The rules' examples, a few together, and the captured logs."""
    for file in sorted(ROOT.glob("rules/*.rules")):
        examples = re.findall(rb"^ *example (.*\n)", file.read_bytes(), re.MULTILINE)
        yield from (b"".join(examples[first : first + 4]) for first in range(0, len(examples), 4))
    yield from (file.read_bytes()[-4000:] for file in sorted(ROOT.glob("tests/captures/logs/*")))


def run(build: Path, target: str, seconds: int) -> bool:
    corpus, findings = build / "corpus" / target, build / "findings"
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for number, sample in enumerate(log_samples() if target == "logs" else ()):
            (corpus / f"sample-{number}").write_bytes(sample)
    findings.mkdir(exist_ok=True)
    dictionary, log = build / f"{target}.dict", build / f"{target}.log"
    dictionary.write_text("".join(f'"{word}"\n' for word in sorted(words(target))))
    command: list[str | Path] = [build / "tests" / f"fuzz_{target}", corpus, SEEDS / target]
    command += [f"-max_total_time={seconds}", f"-dict={dictionary}", f"-artifact_prefix={findings}/{target}-"]
    command += ["-max_len=4096", "-timeout=20", "-close_fd_mask=3", "-print_final_stats=1"]
    command += ["-entropic_scale_per_exec_time=1"]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stderr=output, env=os.environ | {"UBSAN_OPTIONS": "print_stacktrace=1"}
        )
        _, status, usage = os.wait4(process.pid, 0)
    text = log.read_text(errors="replace")
    inputs = sum(map(int, re.findall(r"number_of_executed_units: *(\d+)", text)))
    outcome = f"FAILED, see {log}" if status else "nothing found"
    print(
        f"{target}: {inputs} inputs in {usage.ru_utime + usage.ru_stime:.0f} s of CPU, {outcome}", flush=True
    )
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("seconds", type=int, help="for each target")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SOURCES)}; all by default")
    options = parser.parse_args()
    passed = [run(options.build, target, options.seconds) for target in options.targets or SOURCES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
