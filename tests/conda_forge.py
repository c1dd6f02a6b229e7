"""Newer releases than Debian has, for soak tests."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def installation(variable, package, folder):
    """The prefix that `variable` names. Without it, micromamba makes one in `folder`."""
    prefix = Path(os.environ.get(variable, folder / "prefix"))
    if not prefix.exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"needs {variable} or micromamba")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package], check=True
        )
    return prefix
