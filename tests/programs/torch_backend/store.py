"""The agent's store, reached as PyTorch reaches it: through C++."""

from datetime import timedelta

import torch.distributed as dist
from inputs import NEXT, PREVIOUS, RANK, RANKS, SIZE, refused

SHARED = dist.group.WORLD.get_group_store()
OWN = dist.PrefixStore(f"rank {RANK}", SHARED)


def check_values_reach_other_ranks():
    for size in 0, 1, 32 * 1024 - 1, 32 * 1024 + 1, 3_000_000:
        content = (bytes(range(251)) * (size // 251 + 1))[:size]
        SHARED.set(f"clé {size} for {NEXT}", content)
        assert SHARED.get(f"clé {size} for {RANK}") == content


def check_add_is_atomic():
    tickets = [None] * SIZE
    dist.all_gather_object(tickets, [SHARED.add("tickets", 1) for _ in range(20)])
    assert sorted(ticket for own in tickets for ticket in own) == list(range(1, 20 * SIZE + 1))
    assert OWN.add("wide", -(2**40)) == -(2**40) and OWN.get("wide") == b"%d" % -(2**40)


def check_append():
    for part in "a", b"\0" * 40_000, "z":
        OWN.append("log", part)
    assert OWN.get("log") == b"a" + b"\0" * 40_000 + b"z"


def check_compare_set_agrees_with_pytorch():
    reference = dist.HashStore()
    large = "e" * 40_000
    for expected, desired in ("x", "a"), ("", "b"), ("", "c"), ("bb", "d"), ("b", large), (large, ""):
        assert OWN.compare_set("swap", expected, desired) == reference.compare_set("swap", expected, desired)
        assert OWN.check(["swap"]) == reference.check(["swap"])


def check_several_keys_at_once():
    SHARED.multi_set([f"first {RANK}", f"second {RANK}"], ["1", str(RANK)])
    SHARED.wait([f"second {rank}" for rank in RANKS])
    assert SHARED.check([f"first {rank}" for rank in RANKS])
    assert not SHARED.check([f"first {RANK}", "missing"])
    assert SHARED.multi_get([f"first {PREVIOUS}", f"second {PREVIOUS}"]) == [b"1", b"%d" % PREVIOUS]


def check_delete_count_and_clone():
    if RANK == 0:
        before = OWN.num_keys()
        OWN.clone().set("brief", "x")
        assert OWN.num_keys() == before + 1
        assert OWN.delete_key("brief") and not OWN.delete_key("brief")
        assert OWN.num_keys() == before and not OWN.check(["brief"])


def check_timeouts():
    usual, brief = OWN.timeout, timedelta(milliseconds=5)
    with refused("did not get the keys"):
        OWN.wait(["missing"], brief)
    OWN.set_timeout(brief)
    with refused("did not get the keys"):
        OWN.get("missing")
    OWN.set_timeout(usual)


def check_bad_requests():
    OWN.set("word", "seven")
    with refused("no number"):
        OWN.add("word", 1)
    with refused("NUL"):
        OWN.set("word\0more", "eight")
    assert OWN.get("word") == b"seven"
