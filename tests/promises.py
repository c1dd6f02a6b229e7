"""The lists in frozen/ of what users may rely on."""

import functools
from pathlib import Path

FROZEN = Path(__file__).resolve().parent / "frozen"


@functools.cache
def frozen(name):
    return set((FROZEN / f"{name}.txt").read_text().splitlines())


def check_event(event):
    """The list has each event's fields, and the values that `kind` and `strategy` may have.

    `EVENT?` has the fields that only some such events have."""
    known = {name: words.split() for name, words in (line.split(":") for line in frozen("events"))}
    new = f"If this is new and to be kept for ever, add it to {FROZEN}/events.txt: {event}"
    assert event["event"] in known, new
    assert all(event[key] in known[key] for key in ("kind", "strategy") if key in event), new
    lost = {"version", "job", "time", *known[event["event"]]} - event.keys()
    assert not lost and event["version"] == 1, f"Users rely on version 1, and on {lost}: {event}"
