"""The modules, parameters and helpers that belong to the script's state, whether it lists them or not."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.amp import GradScaler
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from keel.torch import _ddp, _fsdp, _lookup, _optimizers
from keel.torch._state import State, Stateful, trainable_among

T = TypeVar("T")


def unwrap(entry: Stateful) -> Stateful:
    """Accelerate's optimizer only passes its state on, and would hide what kind it holds."""
    while _lookup.is_a(entry, "accelerate.optimizer", "AcceleratedOptimizer"):
        entry = vars(entry)["optimizer"]
    return entry


def _within(entry: Stateful) -> Iterator[object]:
    """An entry and, if it is a wrapper such as a moving average or a trainer, what its attributes hold."""
    yield entry
    if not isinstance(entry, Module | Optimizer | State):
        yield from _lookup.held_by(entry)


def _each(kind: type[T], values: Iterable[object]) -> list[T]:
    return list({id(value): value for value in values if isinstance(value, kind)}.values())


class Members:
    """Every process finds the same ones in the same order, so a snapshot can refer to them by number."""

    def __init__(self, entries: Iterable[Stateful]) -> None:
        self.replicas, self.sharded = _ddp.replicas(), _fsdp.sharded()
        self.found = found = [value for entry in entries for value in _within(entry)]
        roots = _each(Module, found) + [replica.ddp for replica in self.replicas]
        roots += [module for sharded in reversed(self.sharded) for module in sharded.modules]
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        if any(_lookup.is_a(m, "torch.distributed.fsdp", "FullyShardedDataParallel") for m in self.modules):
            raise TypeError("Keel cannot protect FullyShardedDataParallel; use its successor, fully_shard")
        self.optimizers = _each(Optimizer, found)
        sources = [*(r.parameters() for r in roots), *map(_optimizers.parameters_of, self.optimizers)]
        sources.append(trainable_among(found))
        self.parameters = list(dict.fromkeys(parameter for source in sources for parameter in source))
        self.numbers = {parameter: number for number, parameter in enumerate(self.parameters)}
        self.accelerators = _lookup.instances("accelerate.accelerator", "Accelerator")
        self.accelerators.sort(key=lambda accelerator: len(accelerator._optimizers))
        self.scalers = _each(GradScaler, [*found, *(accelerator.scaler for accelerator in self.accelerators)])
        # A copy of a wrapper, as in AveragedModel, is no replica, but it too broadcasts buffers at times.
        self.wrappers = _each(DistributedDataParallel, self.modules)
