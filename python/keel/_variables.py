"""Environment variables for a library that reads them at one moment."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def set_to(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
