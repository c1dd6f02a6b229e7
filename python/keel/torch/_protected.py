"""All that must go back when a step is abandoned: the script's state, and what PyTorch keeps on the side."""

import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from keel import _lib
from keel.torch import _ddp
from keel.torch._image import Reader, Writer
from keel.torch._state import Replicated, Stateful


def check(state: object) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of names and objects, not {type(state).__name__}")
    for name, entry in state.items():
        inner = entry.inner if isinstance(entry, Replicated) else entry
        if not isinstance(inner, Stateful):
            raise TypeError(
                f"state[{name!r}] is a {type(inner).__name__}, which has no state_dict and load_state_dict; "
                "wrap tensors and plain values in keel.torch.State"
            )


def _generators() -> dict[str, Any]:
    numpy = sys.modules.get("numpy.random")
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": numpy.get_state(legacy=False) if numpy else None,
    }


def _set_generators(saved: dict[str, Any]) -> None:
    torch.set_rng_state(saved["torch"])
    random.setstate(saved["python"])
    if saved["numpy"] is not None:
        importlib.import_module("numpy.random").set_state(saved["numpy"])


def _undo_casts(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    """Loading casts an optimizer's state to its parameters' type, which loses a float32 state's bits."""
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        return
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            for name, value in saved["state"].get(number, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][name] = value


def _settings_of(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    numbers = [
        v for group in optimizer.param_groups for _, v in sorted(group.items()) if isinstance(v, float)
    ]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


class Protected:
    def __init__(self, state: Mapping[str, Stateful | Replicated]) -> None:
        self._entries = {
            str(name): entry.inner if isinstance(entry, Replicated) else entry
            for name, entry in state.items()
        }
        self._declared = {str(name) for name, entry in state.items() if isinstance(entry, Replicated)}
        self._replicas = _ddp.replicas()
        self._optimizers = {n: e for n, e in self._entries.items() if isinstance(e, torch.optim.Optimizer)}
        roots = [e for e in self._entries.values() if isinstance(e, torch.nn.Module)]
        roots += [replica.ddp for replica in self._replicas]
        self._modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._module_parameters = list(dict.fromkeys(p for root in roots for p in root.parameters()))
        self._shared_names = {
            parameter: name if number == 0 else f"{name} of model {number}"
            for number, replica in enumerate(self._replicas)
            for name, parameter in replica.ddp.module.named_parameters()
            if replica.is_everywhere and name not in replica.ddp.parameters_to_ignore
        }
        self._stepped: set[torch.optim.Optimizer] = set()
        self._hooks = [
            optimizer.register_step_post_hook(lambda stepped, *_: self._stepped.add(stepped))
            for optimizer in self._optimizers.values()
        ]
        self._image: Writer | None = None
        self._dirty = True
        self._reset_replicas()

    def close(self) -> None:
        self._image = None
        for hook in self._hooks:
            hook.remove()

    def begin_step(self) -> None:
        self._image = None
        self._stepped.clear()
        self._dirty = True

    def _reset_replicas(self) -> None:
        for replica in self._replicas if self._dirty else ():
            replica.reset()
        self._dirty = False

    def _parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._optimizers.values() for group in optimizer.param_groups)
        return list(
            dict.fromkeys([*self._module_parameters, *(p for group in groups for p in group["params"])])
        )

    def _shared_addresses(self) -> dict[int, str]:
        addresses = {parameter.data_ptr(): name for parameter, name in self._shared_names.items()}
        for entry, optimizer in self._optimizers.items():
            for parameter, values in optimizer.state.items():
                if (name := self._shared_names.get(parameter)) is not None:
                    tensors = ((k, v) for k, v in values.items() if torch.is_tensor(v) and not v.is_sparse)
                    addresses.update(
                        (value.data_ptr(), f"{entry}: {key} of {name}") for key, value in tensors
                    )
        return addresses

    def _gradients(self, parameters: list[torch.Tensor]) -> list[torch.Tensor | bool]:
        """A gradient that its optimizer has used is spent: all that matters is that there is one.
        Otherwise the script is accumulating it over steps."""
        waiting = (optimizer for optimizer in self._optimizers.values() if optimizer not in self._stepped)
        unused = {p for optimizer in waiting for group in optimizer.param_groups for p in group["params"]}
        return [False if (grad := p.grad) is None else grad if p in unused else True for p in parameters]

    def _add_comparisons(self, image: Writer) -> None:
        """Regions that are never loaded. They are there to show it if the script left out some state."""
        for parameter, name in self._shared_names.items():
            if parameter.requires_grad and parameter.data_ptr() not in image.addresses:
                image.add_region(name, parameter, _lib.REPLICATED)
        for entry, optimizer in self._optimizers.items():
            if all(p in self._shared_names for group in optimizer.param_groups for p in group["params"]):
                image.add_region(
                    f"{entry}: learning rates and settings", _settings_of(optimizer), _lib.REPLICATED
                )

    def save(self) -> None:
        """Tell the library where the state is now."""
        image = self._image = Writer(self._shared_addresses())
        image.add("names", list(self._entries))
        for name, entry in self._entries.items():
            image.add(name, entry.state_dict(), shared=name in self._declared)
        self._add_comparisons(image)
        parameters = self._parameters()
        side = {
            "training": [module.training for module in self._modules],
            "syncs buffers": [replica.ddp.require_forward_param_sync for replica in self._replicas],
            "syncs gradients": [replica.ddp.require_backward_grad_sync for replica in self._replicas],
            "trainable": [parameter.requires_grad for parameter in parameters],
            "gradients": self._gradients(parameters),
            "grad mode": torch.is_grad_enabled(),
            "generators": _generators(),
        }
        image.add("gradients and generators", side)
        image.register()

    def load(self) -> None:
        self._reset_replicas()
        reader = Reader()
        names = reader.load()
        if sorted(names) != sorted(self._entries):
            raise _lib.Error(f"state has the entries {list(self._entries)}, but the snapshot has {names}")
        for name in names:
            entry, saved = self._entries[name], reader.load()
            entry.load_state_dict(saved)
            if isinstance(entry, torch.optim.Optimizer):
                _undo_casts(entry, saved)
        self._load_side(reader.load())

    def _load_side(self, side: dict[str, Any]) -> None:
        for module, training in zip(self._modules, side["training"], strict=True):
            module.training = training
        for replica, buffers, gradients in zip(
            self._replicas, side["syncs buffers"], side["syncs gradients"], strict=True
        ):
            replica.ddp.require_forward_param_sync = buffers
            replica.ddp.require_backward_grad_sync = gradients
        for parameter, trainable, gradient in zip(
            self._parameters(), side["trainable"], side["gradients"], strict=True
        ):
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)
            parameter.grad = (
                torch.zeros_like(parameter) if gradient is True else None if gradient is False else gradient
            )
        torch.set_grad_enabled(side["grad mode"])
        _set_generators(side["generators"])
