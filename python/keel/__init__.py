"""Keel keeps a distributed job alive, and says why when it cannot. For PyTorch, import `keel.torch`."""

from keel import _job
from keel._lib import Error
from keel._section import section

__all__ = ["Error", "is_replacement", "section"]


def is_replacement() -> bool:
    """Whether this process took over from one that had reached the loop, and will get its state."""
    return _job.current().is_replacement
