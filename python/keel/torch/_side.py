"""What PyTorch and Accelerate keep outside every state_dict, and a repeated step needs as it was."""

import importlib
import random
import sys
from typing import Any

import torch

from keel.torch import _devices, _fitting, _optimizers
from keel.torch._members import Members


def _generators() -> dict[str, Any]:
    numpy = sys.modules.get("numpy.random")
    return {
        "torch": torch.get_rng_state(),
        "devices": _devices.generators(),
        "python": random.getstate(),
        "numpy": numpy.get_state(legacy=False) if numpy else None,
    }


def _set_generators(saved: dict[str, Any]) -> None:
    torch.set_rng_state(saved["torch"])
    _devices.set_generators(saved.get("devices", {}))
    random.setstate(saved["python"])
    if saved["numpy"] is not None:
        importlib.import_module("numpy.random").set_state(saved["numpy"])


def save_scaler(scaler: Any) -> str | None:
    """The device of the scale, which is made at the first use."""
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else str(scale.device)


def load_scaler(scaler: Any, device: str | None) -> None:
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()  # A fault may have come between unscale_ and update.
        if device and scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(torch.device(device))


def _save_accelerator(accelerator: Any) -> tuple[Any, ...]:
    """`accumulate` counts its calls, and the script cannot list an Accelerator, which has no state_dict."""
    scaler = accelerator.scaler
    return accelerator.step, accelerator.sync_gradients, scaler and scaler.state_dict()


def _load_accelerator(accelerator: Any, saved: tuple[Any, ...]) -> None:
    accelerator.step, accelerator.sync_gradients, scaler = saved
    if scaler and accelerator.scaler:
        accelerator.scaler.load_state_dict(scaler)


class Side:
    def __init__(self, members: Members) -> None:
        self._members = members
        self.gradients = _optimizers.Gradients(members.numbers)

    def close(self) -> None:
        self.gradients.close()

    def save(self) -> dict[str, Any]:
        members = self._members
        return {
            "training": [module.training for module in members.modules],
            "syncs": [(w.require_forward_param_sync, w.require_backward_grad_sync) for w in members.wrappers],
            "parameters": [(p.requires_grad, self.gradients.save(p)) for p in members.parameters],
            "replicas": [replica.save() for replica in members.replicas],
            "sharded": [sharded.save() for sharded in members.sharded],
            "accelerators": [_save_accelerator(accelerator) for accelerator in members.accelerators],
            "scalers": [save_scaler(scaler) for scaler in members.scalers],
            "grad mode": torch.is_grad_enabled(),
            "generators": _generators(),
        }

    def check(self, saved: dict[str, Any]) -> None:
        """Whether a checkpoint has as many of everything."""
        members = self._members
        _fitting.check_count("modules", saved["training"], members.modules)
        _fitting.check_count("DistributedDataParallel wrappers", saved["syncs"], members.wrappers)
        _fitting.check_count("modules under fully_shard", saved["sharded"], members.sharded)
        _fitting.check_count("parameters", saved["parameters"], members.parameters)
        _fitting.check_count("Accelerators", saved["accelerators"], members.accelerators)
        _fitting.check_count("GradScalers", saved["scalers"], members.scalers)

    def load(self, saved: dict[str, Any], *, generators: bool) -> None:
        members = self._members
        for sharded, values in zip(members.sharded, saved["sharded"], strict=True):
            sharded.begin_loading(values)
        for module, training in zip(members.modules, saved["training"], strict=True):
            module.training = training
        for wrapper, syncs in zip(members.wrappers, saved["syncs"], strict=True):
            wrapper.require_forward_param_sync, wrapper.require_backward_grad_sync = syncs
        for parameter, (trainable, gradient) in zip(members.parameters, saved["parameters"], strict=True):
            if parameter.requires_grad != trainable:
                parameter.requires_grad_(trainable)
            self.gradients.load(parameter, gradient)
        for replica, used in zip(members.replicas, saved["replicas"], strict=True):
            replica.load(used)
        for sharded, values in zip(members.sharded, saved["sharded"], strict=True):
            sharded.load(values)
        for accelerator, values in zip(members.accelerators, saved["accelerators"], strict=True):
            _load_accelerator(accelerator, values)
        for scaler, device in zip(members.scalers, saved["scalers"], strict=True):
            load_scaler(scaler, device)
        torch.set_grad_enabled(saved["grad mode"])
        if generators:
            _set_generators(saved["generators"])
