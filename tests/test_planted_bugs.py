"""The simulator can fail: each bug here goes into a copy of one source file, and must break a promise."""

import re
import shlex
import subprocess

import pytest
from harness import BUILD, ROOT

pytestmark = pytest.mark.soak

SEEDS = 20000
# A name; the file, its text, and what replaces it; and the promise that a run must report as broken.
BUGS = {
    # The simulator's ranks are a model of src/job/loop.c, so the first two go into the model.
    "overwrite a generation before the next has its copy": (
        "tests/sim/rank.c",
        "if (place_has_copied(sim, machine, rank))",
        "if (process->stepped || place_has_copied(sim, machine, rank))",
        "starts over, though a copy of everything has survived|goes back from step",
    ),
    "overwrite the newest generation": (
        "tests/sim/rank.c",
        "rank->slots[0].generation == keep]",
        "rank->slots[0].generation != keep]",
        "starts over, though a copy of everything has survived|goes back from step",
    ),
    "drop the generation that a recovery has chosen": (
        "src/control/recovery.c",
        "generation == from.generation && written_in == from.written_in",
        "generation == from.generation && written_in < from.written_in",
        "does not hold generation",
    ),
    "choose a generation while a rank may still overwrite it": (
        "src/control/recovery.c",
        "if (all_members(r, PARKED)) {",
        "if (r->in_state[PARKED] >= r->ranks - r->course.together) {",
        "ranks have parked",
    ),
    "mix two runs of one step": (
        "src/control/recovery.c",
        " && member->written_in[slot] == snapshot.written_in)",
        ")",
        "does not hold generation",
    ),
    "accept a rank's word from an old epoch": (
        "src/control/recovery.c",
        "if (ev->epoch != r->course.epoch || r->phase != GATHERING)",
        "if (r->phase != GATHERING)",
        "ranks have parked",
    ),
    "accept a view from an old term": (
        "src/control/following.c",
        "bool current = view->stamp.term >= c->term,",
        "bool current = true,",
        "goes back to term",
    ),
    "let a minority lead": (
        "src/control/scene.c",
        "return 2 * count->votes + count->has_lowest > count->members;",
        "return 3 * count->votes >= count->members;",
        "another view|other news|in a minority|second member",
    ),
    "let a minority train on": (
        "src/control/watching.c",
        "c->adrift = true;",
        "",
        "in a minority",
    ),
    "let both halves lead": (
        "src/control/scene.c",
        "2 * count->votes + count->has_lowest > count->members",
        "2 * count->votes >= count->members",
        "another view|other news|in a minority|second member",
    ),
    "lead without the voters' newer view": (
        "src/control/election.c",
        "adopt(c, packet->blob, packet->more);",
        "(void)packet;",
        "another view|other news|goes back behind",
    ),
    "let node 0's invitation lapse with the controller": (
        "src/control/watching.c",
        "if (is_leader && keel_self(c)->node != 0)",
        "if (false)",
        "founds a job while",
    ),
    "publish a checkpoint without a lost node's shard": (
        "src/control/saving.c",
        "&& poll->places[place].state == KEEL_ASKED))\n        survey(c);",
        "&& poll->places[place].state == KEEL_ASKED))\n        begin_round(c, KEEL_SAVING_PUBLISHING);",
        "publish without the right shard",
    ),
}


def build_with(folder, path, text):
    """keel-sim, by the build's own commands, with `text` in the place of one file."""
    listed = subprocess.check_output(["ninja", "-C", BUILD, "-t", "commands", "keel-sim"], text=True)
    *commands, link = listed.splitlines()
    source, copy = ROOT / path, folder / "planted.c"
    copy.write_text(text)
    (words,) = (shlex.split(line) for line in commands if line.endswith(f" {source}"))
    replaced, planted = words[words.index("-o") + 1], folder / "planted.o"
    flags = [*words[: words.index("-MD")], "-w", "-iquote", source.parent]
    subprocess.run([*flags, "-o", planted, "-c", copy], cwd=BUILD, check=True)
    # An object that comes before a library takes the place of the library's own.
    words = [word for word in shlex.split(link) if word not in (":", "&&", replaced)]
    words[words.index("-o") + 1] = folder / "keel-sim"
    subprocess.run([words[0], planted, *words[1:]], cwd=BUILD, check=True)
    return folder / "keel-sim"


def first_breach(promise, *command):
    """What the simulator says of it, and the command that replays it."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as sweep:
        broken = next((line for line in sweep.stdout if re.search(promise, line)), None)
        replay = next(sweep.stdout, "").removeprefix("replay with: ").split()
        sweep.kill()
    return broken and (broken, replay)


def test_a_copy_without_a_bug_keeps_every_promise(tmp_path):
    path = "src/control/scene.c"
    subprocess.run([build_with(tmp_path, path, (ROOT / path).read_text()), "--seeds", "1000"], check=True)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(tmp_path, name):
    path, sound, planted, promise = BUGS[name]
    text = (ROOT / path).read_text()
    assert text.count(sound) == 1, f"{path} has changed: plant this bug anew"
    simulator = build_with(tmp_path, path, text.replace(sound, planted))
    found = first_breach(promise, simulator, "--scenarios") or first_breach(
        promise, simulator, "--seeds", SEEDS
    )
    assert found, f"no scenario and none of {SEEDS} seeds has broken the promise"
    broken, replay = found
    again = subprocess.run(replay, capture_output=True, text=True)
    assert again.returncode == 1 and broken in again.stdout
    print(f"{name}:", *replay[1:-1], broken.strip())
