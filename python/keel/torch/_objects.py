"""`broadcast_object_list` on a replacement of its source.

PyTorch's source never reads its own broadcast back. A replacement would keep the seed that it has just
drawn, while every other rank has the one that its predecessor drew.
"""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from keel import _job, _lib
from keel.torch._backend import backend_of

_original = c10d.broadcast_object_list


def _take_back(objects: list[Any], group: dist.ProcessGroup, options: dict[str, Any]) -> None:
    parts = [c10d._object_to_tensor(item, "cpu", group, **options)[0] for item in objects]
    sizes = torch.tensor([part.numel() for part in parts], dtype=torch.long, device="cpu")
    dist.broadcast(sizes, group=group, group_src=group.rank())
    data = torch.cat(parts).resize_(int(sizes.sum()))
    dist.broadcast(data, group=group, group_src=group.rank())
    for index, (own, recorded) in enumerate(zip(parts, data.split(sizes.tolist()), strict=True)):
        if not torch.equal(own, recorded):
            objects[index] = c10d._tensor_to_object(recorded, recorded.numel(), group, **options)


@functools.wraps(_original)
def _broadcast_object_list(*arguments: Any, **keywords: Any) -> None:
    given = inspect.signature(_original).bind(*arguments, **keywords).arguments
    group = given.get("group") or dist.group.WORLD
    if (
        isinstance(group, dist.ProcessGroup)
        and backend_of(group)
        and _lib.library().keel_binding_replaying(_job.current().handle)
    ):
        source = given.get("group_src")
        if group.rank() == (dist.get_group_rank(group, given.get("src") or 0) if source is None else source):
            options = {name: given[name] for name in ("weights_only",) if name in given}
            _take_back(given["object_list"], group, options)
            return
    _original(*arguments, **keywords)


def register() -> None:
    for module in dist, c10d:
        module.broadcast_object_list = _broadcast_object_list  # type: ignore[attr-defined]
