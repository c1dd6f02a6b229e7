"""The `keel` backend of torch.distributed, for CPU tensors."""

import ctypes
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from keel import _job, _lib
from keel._lib import Error
from keel.torch._tensors import Buffer, reduction_of
from keel.torch._work import Lane, Work

NAME = "keel"
Tensors = list[torch.Tensor]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"the keel backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _last_of(works: list[Work], outputs: Tensors) -> Work:
    """A group's collectives end in order, so the last stands for all."""
    work = works[-1] if works else Work(None, [])
    work.outputs = outputs
    return work


class Backend(c10d.Backend):
    def __init__(self, ranks: list[int]) -> None:
        job = _job.current()
        super().__init__(ranks.index(job.rank), len(ranks))
        self._rank, self._size = self.rank(), self.size()
        self._group = ctypes.c_void_p()
        members = (ctypes.c_int * len(ranks))(*ranks)
        _lib.call("keel_group_create", job.handle, members, len(ranks), ctypes.byref(self._group))
        self._collectives, self._messages = Lane(ordered=True), Lane(ordered=False)
        self.answer_broadcast: Callable[[torch.Tensor], object] | None = None
        """While this is set, it gives broadcasts their results, and nothing is sent."""

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME)

    def set_timeout(self, timeout: timedelta) -> None:
        nanoseconds = min(int(timeout.total_seconds() * 1e9), 2**62)
        _lib.library().keel_binding_set_timeout(_job.current().handle, nanoseconds)

    def shutdown(self) -> None:
        # The other ranks need this one's part in collectives that it has not waited for.
        self._collectives.settle_operations()
        self.abort()

    def abort(self) -> None:
        group, self._group = self._group, ctypes.c_void_p()
        if group:
            _lib.library().keel_group_destroy(group)
            self._collectives.close()
            self._messages.close()

    def _start(
        self, name: str, outputs: Tensors, source: Buffer | None, target: Buffer | None, *arguments: object
    ) -> Work:
        _job.current()  # Refuses a forked child.
        if not self._group:
            raise Error("this process group has been destroyed")
        lane = self._messages if name in ("keel_send", "keel_recv") else self._collectives
        lane.sweep()
        request = ctypes.c_void_p()
        _lib.call(name, self._group, *arguments, ctypes.byref(request))
        return Work(request, outputs, (source, target), target.unpack if target else None, lane)

    def _check_parts(self, whole: Buffer, part: Buffer, part_count: int, what: str) -> None:
        """The library trusts the sizes of its buffers."""
        if whole.flat.dtype != part.flat.dtype:
            raise Error(f"{what}: one tensor is {whole.flat.dtype} and another {part.flat.dtype}")
        if part.count != part_count:
            raise Error(
                f"{what}: sizes do not fit: a rank's part has {part.flat.numel()} elements, and "
                f"all {self._size} ranks' together have {whole.flat.numel()}"
            )

    def _check_equal_parts(self, whole: Buffer, part: Buffer, what: str) -> None:
        self._check_parts(whole, part, -1 if whole.count % self._size else whole.count // self._size, what)

    def _list_of_parts(self, tensors: Tensors, what: str, *, filled: bool) -> Buffer:
        if len(tensors) != self._size:
            raise Error(f"{what} needs a tensor for each of {self._size} ranks, not {len(tensors)}")
        return Buffer(tensors, filled=filled)

    def barrier(self, opts: c10d.BarrierOptions) -> Work:
        return self._start("keel_barrier", [], None, None)

    def monitored_barrier(self, opts: c10d.BarrierOptions, wait_all_ranks: bool = False) -> None:
        self.barrier(opts).wait(opts.timeout)

    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work:
        if self.answer_broadcast:
            self.answer_broadcast(_only(tensors))
            return Work(None, tensors)
        data = Buffer([_only(tensors)], filled=True)
        return self._start(
            "keel_broadcast", tensors, None, data, data.address, data.count, data.type, opts.rootRank
        )

    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work:
        data, reduction = Buffer(tensors, filled=True), reduction_of(opts.reduceOp, tensors[0])
        arguments = data.address, data.address, data.count, data.type, reduction
        return self._start("keel_allreduce", tensors, None, data, *arguments)

    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> Work:
        data, reduction = Buffer([_only(tensors)], filled=True), reduction_of(opts.reduceOp, tensors[0])
        arguments = data.address, data.address, data.count, data.type, reduction, opts.rootRank
        return self._start("keel_reduce", tensors, None, data, *arguments)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: object) -> Work:
        part, whole = Buffer([input], filled=True), Buffer([output], filled=False)
        self._check_equal_parts(whole, part, "all_gather")
        return self._start(
            "keel_allgather", [output], part, whole, part.address, whole.address, part.count, part.type
        )

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: object) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return _last_of([self.all_gather_single(*pair, opts) for pair in pairs], outputs)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: object) -> Work:
        part = Buffer([_only(inputs)], filled=True)
        whole = self._list_of_parts(_only(outputs), "all_gather", filled=False)
        counts = whole.counts()
        self._check_parts(whole, part, counts[self._rank], "all_gather")
        name, sizes = ("keel_allgather", part.count) if len(set(counts)) == 1 else ("keel_allgatherv", counts)
        return self._start(name, outputs[0], part, whole, part.address, whole.address, sizes, part.type)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: c10d.ReduceScatterOptions
    ) -> Work:
        whole, part = Buffer([input], filled=True), Buffer([output], filled=False)
        self._check_equal_parts(whole, part, "reduce_scatter")
        arguments = whole.address, part.address, part.count, part.type, reduction_of(opts.reduceOp, input)
        return self._start("keel_reduce_scatter", [output], whole, part, *arguments)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return _last_of([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions
    ) -> Work:
        whole = self._list_of_parts(_only(inputs), "reduce_scatter", filled=True)
        part, counts = Buffer([_only(outputs)], filled=False), whole.counts()
        self._check_parts(whole, part, counts[self._rank], "reduce_scatter")
        arguments = whole.address, part.address, counts, part.type, reduction_of(opts.reduceOp, outputs[0])
        return self._start("keel_reduce_scatterv", outputs, whole, part, *arguments)

    def _at_root(self, lists: list[Tensors], part: Buffer, what: str, *, filled: bool) -> Buffer:
        whole = self._list_of_parts(_only(lists), what, filled=filled)
        for count in whole.counts():
            self._check_parts(whole, part, count, what)
        return whole

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> Work:
        part = Buffer([_only(inputs)], filled=True)
        whole = self._at_root(outputs, part, "gather", filled=False) if opts.rootRank == self._rank else None
        arguments = part.address, whole and whole.address, part.count, part.type, opts.rootRank
        return self._start("keel_gather", outputs[0] if whole else [], part, whole, *arguments)

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: c10d.GatherOptions) -> Work:
        part = Buffer([input], filled=True)
        whole = Buffer([output], filled=False) if opts.rootRank == self._rank else None
        if whole:
            self._check_equal_parts(whole, part, "gather")
        arguments = part.address, whole and whole.address, part.count, part.type, opts.rootRank
        return self._start("keel_gather", [output], part, whole, *arguments)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> Work:
        part = Buffer([_only(outputs)], filled=False)
        whole = self._at_root(inputs, part, "scatter", filled=True) if opts.rootRank == self._rank else None
        arguments = whole and whole.address, part.address, part.count, part.type, opts.rootRank
        return self._start("keel_scatter", outputs, whole, part, *arguments)

    def _exchange(
        self, outputs: Tensors, source: Buffer, target: Buffer, sent: Sequence[int], received: Sequence[int]
    ) -> Work:
        self._check_parts(source, target, target.count, "all_to_all")
        arguments = source.address, source.counts(sent), target.address, target.counts(received), source.type
        return self._start("keel_alltoallv", outputs, source, target, *arguments)

    def _split(self, tensor: torch.Tensor, rows: list[int]) -> list[int]:
        total = len(tensor)
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise Error(f"all_to_all: {total} rows cannot be split as {rows} among {self._size} ranks")
        return [count * tensor.shape[1:].numel() for count in rows]

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: object,
    ) -> Work:
        shared = output.untyped_storage().data_ptr() == input.untyped_storage().data_ptr()
        source = Buffer([input.clone() if shared else input], filled=True)
        target = Buffer([output], filled=False)
        return self._exchange(
            [output], source, target, self._split(input, input_rows), self._split(output, output_rows)
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object) -> Work:
        source = self._list_of_parts(inputs, "all_to_all", filled=True)
        target = self._list_of_parts(outputs, "all_to_all", filled=False)
        return self._exchange(
            outputs, source, target, [t.numel() for t in inputs], [t.numel() for t in outputs]
        )

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        data = Buffer([_only(tensors)], filled=True)
        return self._start("keel_send", tensors, data, None, data.address, data.count, data.type, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        data = Buffer([_only(tensors)], filled=False)
        return self._start("keel_recv", tensors, None, data, data.address, data.count, data.type, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise Error("the keel backend cannot receive from whichever rank sends first; give `src`")


def backend_of(group: dist.ProcessGroup) -> Backend | None:
    backend = group._get_backend(torch.device("cpu")) if torch.device("cpu") in group._device_types else None
    return backend if isinstance(backend, Backend) else None


def _create(group: Any, options: object) -> Backend:
    job = _job.current()
    ranks = list(group.global_ranks_in_group) or list(range(group.group_size))
    if not group.global_ranks_in_group and (group.group_rank, group.group_size) != (job.rank, job.size):
        raise Error(
            f"the script asks to be rank {group.group_rank} of {group.group_size}, "
            f"but is rank {job.rank} of {job.size}; start it with `keel run -n {group.group_size}`"
        )
    backend = Backend(ranks)
    backend.set_timeout(group.timeout)
    return backend


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    # The board records every operation, so PyTorch need not spend time on doing that again.
    recording: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    recording.add(NAME)
