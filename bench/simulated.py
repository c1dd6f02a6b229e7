"""How long a simulated job of 16,384 nodes takes to agree on a fault."""

import json
from typing import Any

from common import Setup
from report import duration, table, verdict

SMALL, LARGE = 1024, 16_384
LONGEST_AGREEMENT = 1.0


def simulate(setup: Setup, nodes: int) -> list[dict[str, Any]]:
    """A line on the quiet job, then one for each fault. Simulated time needs no second round."""
    output = setup.run([setup.built("tests/keel-sim"), "--scale", nodes])
    return [json.loads(line) for line in output.splitlines()]


def section(setup: Setup) -> bool:
    (small_quiet, *small_faults), (large_quiet, *large_faults) = (simulate(setup, n) for n in (SMALL, LARGE))
    rows = [
        [
            large["fault"],
            duration(large["detected"]) if large["detected"] else "at once",
            duration(small["agreed"]),
            duration(large["agreed"]),
            verdict(large["agreed"] <= LONGEST_AGREEMENT),
        ]
        for small, large in zip(small_faults, large_faults, strict=True)
    ]
    table(
        "Simulated time from detection until all agents know (target: 1 s; docs/reference/simulator.md)",
        ["fault", "detected", f"{SMALL:,} nodes", f"{LARGE:,} nodes", "target"],
        rows,
    )
    few, many = (quiet["messages_per_node_second"] for quiet in (small_quiet, large_quiet))
    constant = many <= 1.05 * few
    table(
        "A healthy job (target: the same work for each node at any size)",
        ["nodes", "first step after", "messages per node and second", "target"],
        [
            [f"{SMALL:,}", duration(small_quiet["started"]), f"{few:.1f}", ""],
            [f"{LARGE:,}", duration(large_quiet["started"]), f"{many:.1f}", verdict(constant)],
        ],
    )
    return constant and all(fault["agreed"] <= LONGEST_AGREEMENT for fault in large_faults)
