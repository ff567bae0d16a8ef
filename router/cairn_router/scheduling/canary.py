"""Which revision a turn goes to while a canary runs. Pure."""

import zlib

from cairn_store.catalog import Canary


def choose_revision(canary: Canary, conversation: str, held_by: str | None) -> str:
    """`held_by` is the revision of the worker that served its last turn. A conversation stays with that."""
    if held_by in (canary.stable, canary.revision):
        return held_by
    return canary.revision if zlib.crc32(conversation.encode()) % 100 < canary.percent else canary.stable
