"""`steps(..., data=loader)`: one batch a step, epoch after epoch, from a position that can go back.

A loader cannot be saved, so a position says how to get there: what the loader drew on when the epoch began,
how many batches it has given since, and, if the loader can skip, a mark shortly before the last of them.
Going back loads that last batch again, and its fingerprint shows whether the way was right.
"""

from keel.torch._data.feed import Feed, check
from keel.torch._data.others import Others

__all__ = ["Feed", "Others", "check"]
