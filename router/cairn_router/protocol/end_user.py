"""The person that a caller says a request is for, as usage names them."""

import hashlib

import msgspec

from cairn_prompt import Json

MAX_USER_BYTES = 64
_DIGEST_LENGTH = 12


def end_user(document: Json) -> str:
    """A name that is too long, or not printable, is cut and ends in a digest, so that two stay apart."""
    metadata = document.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    given = document.get("user") or document.get("safety_identifier") or user_id or ""
    raw = given.encode() if isinstance(given, str) else msgspec.json.encode(given)
    if len(raw) <= MAX_USER_BYTES and raw.decode().isprintable():
        return raw.decode()
    start = raw[: MAX_USER_BYTES - _DIGEST_LENGTH - 1].decode(errors="ignore")
    return f"{''.join(filter(str.isprintable, start))}~{hashlib.sha256(raw).hexdigest()[:_DIGEST_LENGTH]}"
