"""torch.distributed's operations as libkeel's."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._C import _distributed_c10d as c10d

from keel import _job, _lib
from keel._lib import Error
from keel.torch import _sparse
from keel.torch._tensors import Buffer, Outline, Tensors, kind_of, reduction_of
from keel.torch._work import Lane, Work, finish


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"the keel backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _last_of(works: list[Work | None], outputs: Tensors) -> Work:
    """A group's collectives end in order, so the last stands for all."""
    work = (works[-1] if works else None) or Work(None, [])
    work.outputs = outputs
    return work


class Carrier:
    """One group of the library. Like NCCL's, an operation that is not asynchronous may give no Work."""

    _buffer = Buffer

    def __init__(self, ranks: list[int]) -> None:
        job = _job.current()
        self.ranks, self._rank, self._size = ranks, ranks.index(job.rank), len(ranks)
        self._group = ctypes.c_void_p()
        self._create(job.handle, (ctypes.c_int * len(ranks))(*ranks), len(ranks))
        self._collectives, self._messages = Lane(ordered=True), Lane(ordered=False)

    def _create(self, *members: object) -> None:
        _lib.call("keel_group_create", *members, ctypes.byref(self._group))

    def settle_collectives(self) -> None:
        self._collectives.settle_operations()

    def close(self) -> None:
        group, self._group = self._group, ctypes.c_void_p()
        if group:
            _lib.library().keel_group_destroy(group)
            self._collectives.close()
            self._messages.close()

    def _start(
        self,
        name: str,
        opts: Any,
        outputs: Tensors,
        source: Buffer | None,
        target: Buffer | None,
        *arguments: object,
        then: Callable[[], object] | None = None,
    ) -> Work | None:
        """Messages have no `opts`."""
        _job.current()  # Refuses a forked child.
        if not self._group:
            raise Error("this process group has been destroyed")
        lane = self._messages if opts is None else self._collectives
        lane.sweep()
        request = ctypes.c_void_p()
        _lib.call(name, self._group, *arguments, ctypes.byref(request))
        unpack = target.unpack if target else then
        if opts is not None and not opts.asyncOp and lane.ends_soon(request, (source, target)):
            if unpack:
                unpack()
            return None
        return Work(request, outputs, (source, target), unpack, lane)

    def _check_parts(self, whole: Buffer, part: Buffer, part_count: int, what: str) -> None:
        """The library trusts the sizes of its buffers."""
        if whole.flat.dtype != part.flat.dtype:
            raise Error(f"{what}: one tensor is {whole.flat.dtype} and another {part.flat.dtype}")
        if part.count != part_count:
            raise Error(
                f"{what}: sizes do not fit: a rank's part has {part.numel} elements, and "
                f"all {self._size} ranks' together have {whole.numel}"
            )

    def _check_equal_parts(self, whole: Buffer, part: Buffer, what: str) -> None:
        self._check_parts(whole, part, -1 if whole.count % self._size else whole.count // self._size, what)

    def _list_of_parts(
        self, tensors: Tensors, what: str, *, filled: bool, factor: float | None = None
    ) -> Buffer:
        if len(tensors) != self._size:
            raise Error(f"{what} needs a tensor for each of {self._size} ranks, not {len(tensors)}")
        return self._buffer(tensors, filled=filled, factor=factor)

    def barrier(self, opts: c10d.BarrierOptions, then: Callable[[], object] | None = None) -> Work | None:
        return self._start("keel_barrier", opts, [], None, None, then=then)

    def broadcast(self, tensors: Tensors, opts: c10d.BroadcastOptions) -> Work | None:
        data = self._buffer([only(tensors)], filled=True)
        return self._start(
            "keel_broadcast", opts, tensors, None, data, data.address, data.count, data.type, opts.rootRank
        )

    def allreduce(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work | None:
        if only(tensors).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_sparse(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work | None:
        """Returns only once all members have called it: their indices decide how much is summed."""
        if kind_of(opts.reduceOp) not in (c10d.ReduceOp.SUM, c10d.ReduceOp.AVG):
            raise Error("sparse tensors can only be summed or averaged")
        data = _sparse.Union(only(tensors), self._gather_columns)
        reduction, _ = reduction_of(opts.reduceOp, data.flat)
        arguments = data.address, data.address, data.count, data.type, reduction
        return self._start("keel_allreduce", opts, tensors, None, data, *arguments)

    def _gather_columns(self, own: torch.Tensor) -> Tensors:
        """Every member's matrix, which may differ in width."""
        opts = c10d.AllgatherOptions()
        widths = torch.empty(self._size, dtype=torch.int64, device="cpu")
        finish(self.all_gather_single(widths, widths.new_tensor([own.shape[1]]), opts))
        parts = [own.new_empty(len(own), width) for width in widths.tolist()]
        finish(self.allgather([parts], [own], opts))
        return parts

    def allreduce_coalesced(self, tensors: Tensors, opts: c10d.AllreduceOptions) -> Work | None:
        reduction, factor = reduction_of(opts.reduceOp, tensors[0])
        data = self._buffer(tensors, filled=True, factor=factor)
        arguments = data.address, data.address, data.count, data.type, reduction
        return self._start("keel_allreduce", opts, tensors, None, data, *arguments)

    def reduce(self, tensors: Tensors, opts: c10d.ReduceOptions) -> Work | None:
        reduction, factor = reduction_of(opts.reduceOp, only(tensors))
        data = self._buffer(tensors, filled=True, factor=factor)
        result = data if opts.rootRank == self._rank else None
        arguments = data.address, data.address, data.count, data.type, reduction, opts.rootRank
        return self._start("keel_reduce", opts, tensors, data, result, *arguments)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: object) -> Work | None:
        part, whole = self._buffer([input], filled=True), self._buffer([output], filled=False)
        self._check_equal_parts(whole, part, "all_gather")
        return self._start(
            "keel_allgather", opts, [output], part, whole, part.address, whole.address, part.count, part.type
        )

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: object) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))
        return _last_of([self.all_gather_single(*pair, opts) for pair in pairs], outputs)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: object) -> Work | None:
        part = self._buffer([only(inputs)], filled=True)
        whole = self._list_of_parts(only(outputs), "all_gather", filled=False)
        counts = whole.counts()
        self._check_parts(whole, part, counts[self._rank], "all_gather")
        name, sizes = ("keel_allgather", part.count) if len(set(counts)) == 1 else ("keel_allgatherv", counts)
        return self._start(name, opts, outputs[0], part, whole, part.address, whole.address, sizes, part.type)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: object) -> Work | None:
        sizes = [tensor.numel() for tensor in inputs]
        if [[tensor.numel() for tensor in part] for part in outputs] != [sizes] * self._size:
            raise Error(
                f"all_gather_coalesced needs tensors of {sizes} elements for each of {self._size} ranks"
            )
        results = [tensor for part in outputs for tensor in part]
        part, whole = self._buffer(inputs, filled=True), self._buffer(results, filled=False)
        self._check_equal_parts(whole, part, "all_gather_coalesced")
        return self._start(
            "keel_allgather", opts, results, part, whole, part.address, whole.address, part.count, part.type
        )

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: c10d.ReduceScatterOptions
    ) -> Work | None:
        reduction, factor = reduction_of(opts.reduceOp, input)
        whole, part = self._buffer([input], filled=True, factor=factor), self._buffer([output], filled=False)
        self._check_equal_parts(whole, part, "reduce_scatter")
        arguments = whole.address, part.address, part.count, part.type, reduction
        return self._start("keel_reduce_scatter", opts, [output], whole, part, *arguments)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: c10d.ReduceScatterOptions
    ) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))
        return _last_of([self.reduce_scatter_single(*pair, opts) for pair in pairs], outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ReduceScatterOptions
    ) -> Work | None:
        reduction, factor = reduction_of(opts.reduceOp, only(outputs))
        whole = self._list_of_parts(only(inputs), "reduce_scatter", filled=True, factor=factor)
        part, counts = self._buffer([only(outputs)], filled=False), whole.counts()
        self._check_parts(whole, part, counts[self._rank], "reduce_scatter")
        arguments = whole.address, part.address, counts, part.type, reduction
        return self._start("keel_reduce_scatterv", opts, outputs, whole, part, *arguments)

    def _at_root(self, lists: list[Tensors], part: Buffer, what: str, *, filled: bool) -> Buffer:
        whole = self._list_of_parts(only(lists), what, filled=filled)
        for count in whole.counts():
            self._check_parts(whole, part, count, what)
        return whole

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: c10d.GatherOptions) -> Work | None:
        part = self._buffer([only(inputs)], filled=True)
        whole = self._at_root(outputs, part, "gather", filled=False) if opts.rootRank == self._rank else None
        arguments = part.address, whole and whole.address, part.count, part.type, opts.rootRank
        return self._start("keel_gather", opts, outputs[0] if whole else [], part, whole, *arguments)

    def gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: c10d.GatherOptions
    ) -> Work | None:
        part = self._buffer([input], filled=True)
        whole = self._buffer([output], filled=False) if opts.rootRank == self._rank else None
        if whole:
            self._check_equal_parts(whole, part, "gather")
        arguments = part.address, whole and whole.address, part.count, part.type, opts.rootRank
        return self._start("keel_gather", opts, [output], part, whole, *arguments)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: c10d.ScatterOptions) -> Work | None:
        part = self._buffer([only(outputs)], filled=False)
        whole = self._at_root(inputs, part, "scatter", filled=True) if opts.rootRank == self._rank else None
        arguments = whole and whole.address, part.address, part.count, part.type, opts.rootRank
        return self._start("keel_scatter", opts, outputs, whole, part, *arguments)

    def _exchange(
        self,
        opts: object,
        outputs: Tensors,
        source: Buffer,
        target: Buffer,
        sent: Sequence[int],
        received: Sequence[int],
    ) -> Work | None:
        self._check_parts(source, target, target.count, "all_to_all")
        arguments = source.address, source.counts(sent), target.address, target.counts(received), source.type
        return self._start("keel_alltoallv", opts, outputs, source, target, *arguments)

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
    ) -> Work | None:
        shared = output.untyped_storage().data_ptr() == input.untyped_storage().data_ptr()
        source = self._buffer([input.clone() if shared and input.is_cpu else input], filled=True)
        target = self._buffer([output], filled=False)
        return self._exchange(
            opts, [output], source, target, self._split(input, input_rows), self._split(output, output_rows)
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object) -> Work | None:
        source = self._list_of_parts(inputs, "all_to_all", filled=True)
        target = self._list_of_parts(outputs, "all_to_all", filled=False)
        return self._exchange(
            opts, outputs, source, target, [t.numel() for t in inputs], [t.numel() for t in outputs]
        )

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        data = self._buffer([only(tensors)], filled=True)
        return self._start(
            "keel_send", None, tensors, data, None, data.address, data.count, data.type, peer, tag
        )

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work | None:
        data = self._buffer([only(tensors)], filled=False)
        return self._start(
            "keel_recv", None, tensors, None, data, data.address, data.count, data.type, peer, tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise Error("the keel backend cannot receive from whichever rank sends first; give `src`")


class Announcer(Carrier):
    """Shows operations on the board, compares them and waits for them, but moves none of their data."""

    _buffer = Outline

    def __init__(self, ranks: list[int], kind: str) -> None:
        self._of_host = kind == "cpu"
        super().__init__(ranks)

    def _create(self, *members: object) -> None:
        _lib.call("keel_binding_announcer_create", *members, self._of_host, ctypes.byref(self._group))
