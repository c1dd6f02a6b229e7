"""Watching a script that uses torch.distributed and knows nothing of Keel: see docs/pytorch.md.

_site/sitecustomize.py loads this under another name than `keel`, so all imports here are relative.
"""

import os
import sys


def watch() -> None:
    """Call when torch has been imported. PyTorch does, as an entry point; under `keel run` or not."""
    if os.environ.get("KEEL_WATCH_TORCH") != "on":
        return
    try:
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        if c10d and not hasattr(c10d, "_keel_groups"):
            from ._groups import Groups

            vars(c10d)["_keel_groups"] = Groups(c10d)
    except Exception as error:
        print(f"keel: collectives are not watched: {error!r}", file=sys.stderr)
