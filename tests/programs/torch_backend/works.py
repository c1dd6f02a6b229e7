"""Operations in progress: waits, futures, messages, and a Work that the script drops."""

import functools
import gc
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from inputs import FORMS, LARGE, NEXT, PREVIOUS, RANK, RANKS, SIZE, refused, same, strided, total, values

STORE = dist.group.WORLD.get_group_store()


def check_waits_in_any_order():
    tensors = [form.of(RANK) for form in FORMS]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work, tensor, form in reversed(list(zip(works, tensors, FORMS, strict=True))):
        assert work.wait() and work.is_completed()
        same(tensor, total(form.shape, form.dtype))


def check_polling_alone_ends_an_operation():
    tensor = values(RANK, (LARGE,))
    work = dist.all_reduce(tensor, async_op=True)
    while not work.is_completed():
        pass
    same(tensor, total((LARGE,)))


def start_late_on_rank_0(key, start, meanwhile):
    """Start an operation that cannot end before the other ranks have called `meanwhile` with its Work."""
    if RANK == 0:
        STORE.wait([f"started {key} {rank}" for rank in RANKS[1:]])
        return start()
    work = start()
    meanwhile(work)
    STORE.set(f"started {key} {RANK}", "")
    return work


def check_a_wait_that_times_out_can_be_repeated():
    def time_out(work):
        assert not work.is_completed()
        with refused("did not end within"):
            work.wait(timedelta(milliseconds=5))

    tensor = values(RANK, (7,))
    start_late_on_rank_0("timeout", lambda: dist.all_reduce(tensor, async_op=True), time_out).wait()
    same(tensor, total((7,)))


def check_futures():
    with torch.inference_mode():  # The thread that completes the future is not in this mode.
        tensor = strided(values(RANK, (5, 3)))
        work = start_late_on_rank_0(
            "future", lambda: dist.all_reduce(tensor, async_op=True), dist.Work.get_future
        )
        same(work.get_future().then(lambda done: done.value()[0] * 2).wait(), total((5, 3)) * 2)


def check_a_callback_may_wait_for_another_future():
    """As PowerSGD's hook does. Rank 0 is late for both operations, so neither has ended when it is asked."""

    def sum_again(done):
        start = functools.partial(dist.all_reduce, done.value()[0], async_op=True)
        return start_late_on_rank_0("second", start, dist.Work.get_future).get_future().wait()[0]

    chained, start = [], functools.partial(dist.all_reduce, values(RANK, (7,)), async_op=True)
    work = start_late_on_rank_0(
        "first", start, lambda work: chained.append(work.get_future().then(sum_again))
    )
    same((chained[0] if chained else work.get_future().then(sum_again)).wait(), total((7,)) * SIZE)


def check_futures_of_messages_end_in_any_order():
    late, early = (dist.irecv(torch.zeros(1), PREVIOUS, tag=tag).get_future() for tag in (1, 2))
    for tag, future in (2, early), (1, late):
        dist.all_reduce(torch.zeros(1))
        dist.send(torch.tensor([float(tag)]), NEXT, tag=tag)
        assert future.wait()[0].item() == tag


def check_autograd_does_not_see_a_collective():
    """Megatron's layers sum a tensor in place that the graph may hold."""
    for lay_out in torch.clone, strided:
        saved = lay_out(values(RANK, (5, 3))).requires_grad_().exp()
        dist.all_reduce(saved.detach())
        saved.sum().backward()


def check_a_reduce_scatter_in_inference_mode():
    with torch.inference_mode():
        part = values(0, (3,))
        dist.reduce_scatter_single(part, values(RANK, (3,)).repeat(SIZE))
        same(part, total((3,)))


def check_a_result_that_cannot_be_stored_fails_its_future():
    tensor = torch.ones(1).expand(3)
    work = start_late_on_rank_0(
        "failure", lambda: dist.all_reduce(tensor, async_op=True), dist.Work.get_future
    )
    with refused("single memory location"):
        work.get_future().wait()


def check_a_barrier_delivers_the_results_of_dropped_works():
    gathered = [[torch.zeros(3) for _ in RANKS] for _ in range(4)]

    def start_all():
        for parts in gathered:
            dist.all_gather(parts, values(RANK, (3,)), async_op=True)
        return dist.barrier(async_op=True)

    start_late_on_rank_0("dropped", start_all, lambda work: gc.collect()).wait()
    same(gathered, [[values(rank, (3,)) for rank in RANKS]] * 4)


def check_a_dropped_work_keeps_its_tensor_alive():
    tensor = values(RANK, (LARGE,))
    dist.all_reduce(tensor, async_op=True)
    if RANK != 0:
        del tensor
        torch.full((LARGE,), torch.nan)
    dist.barrier()
    if RANK == 0:
        same(tensor, total((LARGE,)))


def check_messages():
    for form in FORMS:
        received = form.blank()
        work = dist.isend(form.of(RANK), NEXT)
        assert dist.recv(received, PREVIOUS) == PREVIOUS
        work.wait()
        same(received, form.of(PREVIOUS))


def check_tags_match_in_any_order():
    shapes = {0: (3,), 7: (LARGE,), 2**31 - 1: (3,)}
    works = [dist.isend(values((RANK, tag), shape), NEXT, tag=tag) for tag, shape in shapes.items()]
    for tag, shape in reversed(shapes.items()):
        received = torch.zeros(shape)
        dist.irecv(received, PREVIOUS, tag=tag).wait()
        same(received, values((PREVIOUS, tag), shape))
    for work in works:
        work.wait()


def check_batched_messages_and_objects():
    received, objects = torch.zeros(LARGE), [None]
    batch = [dist.P2POp(dist.isend, values(RANK, (LARGE,)), NEXT), dist.P2POp(dist.irecv, received, PREVIOUS)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(received, values(PREVIOUS, (LARGE,)))
    if RANK == 0:
        dist.send_object_list([{"a": 1}], SIZE - 1)
    elif RANK == SIZE - 1:
        assert dist.recv_object_list(objects, 0) == 0 and objects == [{"a": 1}]


def check_an_unanswered_receive_holds_nothing_up():
    late = dist.irecv(torch.zeros(1), PREVIOUS, tag=1).get_future()
    dist.all_reduce(torch.ones(LARGE), async_op=True).get_future().wait()
    sent = []
    for _ in range(50):
        tensor = torch.ones(1)
        sent.append(weakref.ref(tensor))
        dist.isend(tensor, NEXT)
        dist.recv(torch.zeros(1), PREVIOUS)
    assert sum(reference() is not None for reference in sent) < 25, "dropped sends pile up"
    dist.send(torch.tensor([5.0]), NEXT, tag=1)
    assert late.wait()[0].item() == 5
