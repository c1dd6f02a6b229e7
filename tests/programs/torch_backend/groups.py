"""Making and destroying process groups."""

from datetime import timedelta

import torch
import torch.distributed as dist
from inputs import LARGE, RANK, SIZE, refused, same, total, values


def check_a_subgroup_takes_global_ranks():
    members = [0, SIZE - 1]
    group = dist.new_group(members)
    if RANK in members:
        summed, shared, message = (values(RANK, (9,)) for _ in range(3))
        dist.all_reduce(summed, group=group)
        dist.broadcast(shared, SIZE - 1, group=group)
        (dist.recv if RANK == 0 else dist.send)(message, SIZE - 1 - RANK, group=group)
        same([summed, shared, message], [total((9,), ranks=members), *[values(SIZE - 1, (9,))] * 2])


def check_groups_of_one():
    group, _ = dist.new_subgroups(1)
    parts = [torch.zeros(3)]
    dist.all_gather(parts, values(RANK, (3,)), group=group)
    same(parts, [values(RANK, (3,))])


def check_groups_of_the_same_ranks_are_independent():
    cases = [(dist.new_group(), values(RANK, (count,))) for count in (5, LARGE)]
    works = [dist.all_reduce(t, group=group, async_op=True) for group, t in cases[:: 1 if RANK else -1]]
    for work in works:
        work.wait()
    same([tensor for _, tensor in cases], [total((5,)), total((LARGE,))])


def check_monitored_barrier():
    group = dist.new_group()
    dist.set_timeout(timedelta(minutes=5), group)
    dist.monitored_barrier(group)
    if RANK != 0:
        with refused("did not end within"):
            dist.monitored_barrier(group, timedelta(milliseconds=5))
    dist.barrier()
    if RANK == 0:
        dist.monitored_barrier(group)


def check_destroying_a_group_ends_its_operations():
    group, tensor = dist.new_group(), values(RANK, (LARGE,))
    unanswered = dist.irecv(torch.zeros(1), (RANK + 1) % SIZE, group).get_future()
    dist.all_reduce(tensor, group=group, async_op=True)
    dist.destroy_process_group(group)
    same(tensor, total((LARGE,)))
    with refused("destroyed before the operation ended"):
        unanswered.wait()
    with refused("has been destroyed"):
        group.allreduce([tensor])


def check_destroy_and_init_again_beside_gloo():
    for _ in range(2):
        dist.destroy_process_group()
        dist.init_process_group("keel")
        store = dist.group.WORLD.get_group_store()
        assert store.add(f"visits {RANK}", 1) == 1, "the store holds the keys of an earlier group"
        ours = torch.randn(1000, generator=torch.Generator().manual_seed(RANK))
        theirs = ours.clone()
        dist.all_reduce(ours)
        dist.all_reduce(theirs, group=dist.new_group(backend="gloo"))
        torch.testing.assert_close(ours, theirs)
