"""Scripts assign new tensors to buffers, and other memory to parameters.

load_state_dict only fills the tensors that it finds. One may have another shape or type than the saved one,
or share its memory with something else, as when an average stands in for the weights in an evaluation.
"""

from typing import Any

import torch

from keel.torch._members import Members

Buffers = dict[tuple[int, str], torch.Tensor | None]
"""By the number of their module, and their name."""


class Assigned:
    def __init__(self, members: Members) -> None:
        self._modules: list[Any] = members.modules
        plain = (p for p in members.parameters if type(p) in (torch.Tensor, torch.nn.Parameter))
        self._parameters = [p for p in plain if p.layout == torch.strided]
        self._memory: list[torch.Tensor] = []
        self._first = self._buffers()

    def _buffers(self) -> Buffers:
        return {
            (number, name): buffer
            for number, module in enumerate(self._modules)
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        }

    def buffers(self) -> Buffers:
        """Those that are not the ones with which the loop began."""
        return {key: buffer for key, buffer in self._buffers().items() if buffer is not self._first.get(key)}

    def set_buffers(self, buffers: Buffers) -> None:
        for (number, name), buffer in buffers.items():
            self._modules[number]._buffers[name] = buffer

    def note_memory(self) -> None:
        self._memory = [parameter.data for parameter in self._parameters]

    def undo(self) -> None:
        """Go back to the first buffers, and to the memory last noted."""
        for number, name in self._buffers().keys() - self._first.keys():
            del self._modules[number]._buffers[name]
        self.set_buffers(self._first)
        for parameter, memory in zip(self._parameters, self._memory, strict=False):
            if parameter.data_ptr() != memory.data_ptr():
                parameter.data = memory
