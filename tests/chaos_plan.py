"""What a seed stands for: a job, and the mishaps that befall it. The machine's timing is all that varies."""

import random
from dataclasses import dataclass

from chaos_mishaps import MISHAPS, NODE_TIMEOUT
from harness import PROGRAMS, SCRIPTS

FOREVER = 10**9
# PyTorch's sums depend on its threads, of which a rank that is alone on its node would get more.
ENV = {"OMP_NUM_THREADS": 1, "SAME_SEED": 1}


@dataclass(frozen=True)
class Workload:
    command: tuple
    """The number of steps follows. A file named "enough" ends the loop sooner."""
    layouts: tuple
    """Each working node's ranks. Two ranks would hide a sum in another order."""
    stuck_after: int
    rounds: int


# A start costs PyTorch seconds, so its jobs take more rounds each.
WORKLOADS = {
    "c": Workload(
        (PROGRAMS / "faulty",),
        ([3], [2, 1], [1, 1, 1], [1, 1, 1], [1, 2, 1], [1, 1, 1, 1], [2, 1, 1, 1, 1]),
        stuck_after=5,
        rounds=4,
    ),
    "ddp": Workload(
        (SCRIPTS / "ddp_training.py", "keel"),
        ([3], [2, 1], [1, 1, 1], [1, 1, 1], [1, 2, 1]),
        stuck_after=20,
        rounds=8,
    ),
    "fsdp2": Workload(
        (SCRIPTS / "features.py", "fsdp,hybrid"),
        ([4], [2, 2], [1, 2, 1], [1, 2, 1], [2, 1, 1]),
        stuck_after=20,
        rounds=8,
    ),
}


@dataclass(frozen=True)
class Blow:
    mishap: str
    begins: float
    ends: float
    """Seconds into the round."""
    seed: int
    """Picks the victims."""

    def __str__(self):
        return f"{self.mishap} {self.begins:.3f}-{self.ends:.3f}"


class Plan:
    def __init__(self, name, seed, rounds=None):
        rng = random.Random(f"{name} {seed}")
        self.name, self.seed, self.workload = name, seed, WORKLOADS[name]
        working = rng.choice(self.workload.layouts)
        self.world, self.workers = sum(working), len(working)
        self.spares = int(rng.random() < 0.3 and self.workers > 2)
        self.ranks = working + [1] * self.spares
        self.provider = rng.choice(("net", "net", "net", "tcp;ofi_rxm"))
        self.snapshot_every = rng.choice((1, 1, 1, 3))
        self.checkpoint_every = rng.choice((None, 2, 7))
        self.strikes_the_start, self.strikes_the_end = rng.random() < 0.25, rng.random() < 0.25
        self.rounds = [self._round(rng) for _ in range(rounds or self.workload.rounds)]

    def __str__(self):
        return (
            f"ranks {self.ranks}, {self.spares} spare, {self.provider}, "
            f"snapshot every {self.snapshot_every}, checkpoint every {self.checkpoint_every}"
        )

    def _round(self, rng):
        """A later blow falls from a millisecond to seconds after the first: in any phase of its recovery."""
        fitting = [name for name, mishap in MISHAPS.items() if mishap.fits(self)]
        names = rng.choices(fitting, [MISHAPS[name].weight for name in fitting], k=rng.choice((1, 2, 2, 3)))
        blows, begins = [], 10 ** rng.uniform(-3, -0.5)
        for name in names:
            brief, borderline = rng.uniform(0, 1), NODE_TIMEOUT * rng.uniform(0.7, 1.3)
            long = MISHAPS[name].patience(self) + rng.uniform(1, 2)
            lasts = rng.choice((brief, borderline, long)) if MISHAPS[name].lasts else 0
            blows.append(Blow(name, begins, begins + lasts, rng.getrandbits(32)))
            begins += 10 ** rng.uniform(-3, 0.5)
        return blows
