"""What the application has registered. It may do so before or after the processor starts."""

import dataclasses
import functools
from collections.abc import Callable

from keel import _lib

Function = Callable[..., object]


@dataclasses.dataclass
class Application:
    handlers: dict[str, tuple[Function, object]] = dataclasses.field(default_factory=dict)
    args: object = None
    layout: list[tuple[list[int], int]] = dataclasses.field(default_factory=list)
    dp_group: list[int] = dataclasses.field(default_factory=list)
    framework: str | None = None
    device: int | None = None

    def bind(self, name: str, arguments: tuple[object, ...], params: str = "") -> Callable[[], object] | None:
        """The callback with all its arguments: `arguments`, and then those that its kind ends with."""
        if name not in self.handlers:
            return None
        function, context = self.handlers[name]
        if name == "stream_sync":
            return function
        if name == "exit" or (name == "rename" and for_mindspore()):
            return functools.partial(function, *arguments, context)
        last = () if name == "rename" else (params,) if name.startswith("zit_") else (context,)
        return functools.partial(function, *arguments, self.args, *last)

    def stops_before_dump(self) -> bool:
        return bool(self.framework or _lib.setting("stop-clean-before-dump"))


@functools.cache
def for_mindspore() -> bool:
    return bool(_lib.setting("mindspore"))


application = Application()
