"""The check behind `make lint` that folders include only downward."""

import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.parametrize(
    ("source", "header", "complaint"),
    [
        ("coll/sum.c", '"base/log.h"', ""),
        ("coll/sum.c", '"coll/sum.h"', ""),
        ("base/log.c", "<sys/stat.h>", ""),
        ("base/log.c", '"job/job.h"', "log.c:2: base/ (row 0) may not include from job/ (row 5)"),
        ("base/log.h", "<job/job.h>", "may not include from job/"),
        ("base/deep/log.c", '"../../job/job.h"', "may not include from job/"),
        ("board/page.c", '"wire/message.h"', "may not include from wire/"),
        ("extras/new.c", '"base/log.h"', "extras has no row"),
    ],
)
def test_only_downward_includes_pass(tmp_path, source, header, complaint):
    path = tmp_path / source
    path.parent.mkdir(parents=True)
    path.write_text(f"/* A comment. */\n#include {header}\n")
    command = [sys.executable, ROOT / "scripts" / "check_layers.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (1 if complaint else 0)
    assert complaint in result.stderr
