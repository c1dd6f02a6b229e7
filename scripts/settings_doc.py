#!/usr/bin/env python3
"""Rewrite the table in docs/settings.md from the settings table of a built `keel`."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BEGIN = "<!-- scripts/settings_doc.py writes this table. -->\n"
END = "<!-- End of the table. -->\n"


def as_code(words: list[str]) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


def row(setting: dict[str, Any]) -> str:
    spellings = as_code(setting["flags"]), as_code(setting["variables"])
    cells = [*spellings, setting["range"], as_code([setting["default"]]), setting["help"]]
    return f"| {' | '.join(cells)} |\n"


def table(keel: Path) -> str:
    settings = json.loads(subprocess.check_output([keel, "config", "--json"]))
    heading = "| Flags | Variables | Values | Default | Meaning |\n|---|---|---|---|---|\n"
    return heading + "".join(map(row, settings.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keel", nargs="?", type=Path, default=ROOT / "build" / "bin" / "keel")
    parser.add_argument("page", nargs="?", type=Path, default=ROOT / "docs" / "settings.md")
    args = parser.parse_args()
    before, rest = args.page.read_text().split(BEGIN)
    _, after = rest.split(END)
    args.page.write_text(f"{before}{BEGIN}\n{table(args.keel)}\n{END}{after}")


if __name__ == "__main__":
    main()
