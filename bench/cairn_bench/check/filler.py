"""Text that lengthens a conversation, and holds no answer to any probe."""

import random

_PARTS = ("parser", "scheduler", "installer", "compiler", "linker", "formatter", "database", "gateway", "renderer")
_EVENTS = (
    "was rebuilt without any warnings",
    "passed all of its tests",
    "wrote its report to the archive",
    "waited for a lock and then went on",
    "read its settings from the usual place",
    "finished a little earlier than planned",
    "cleared its temporary files",
    "was restarted after an update",
)
_TIMES = ("In the morning", "After that", "Later on", "Before the release", "Overnight", "In the second run")


def filler(seed: int, characters: int) -> str:
    """Whole sentences, of at most this many characters."""
    draw, text = random.Random(seed).choice, ""
    while len(longer := f"{text} {draw(_TIMES)}, the {draw(_PARTS)} {draw(_EVENTS)}.".lstrip()) <= characters:
        text = longer
    return text
