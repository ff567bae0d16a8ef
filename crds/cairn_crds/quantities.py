"""Sizes and durations, spelled as Kubernetes spells them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGT]i|[kMGT])?")
_BYTES = {None: 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)([hms])")
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def to_bytes(size: str | int) -> int:
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ValueError(f"{size!r} is not a size; write one like 512Mi or 4Gi")
    return int(Decimal(match[1]) * _BYTES[match[2]])


def to_seconds(duration: str) -> float:
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))
    if _DURATION_PART.sub("", duration) or seconds < 1:
        raise ValueError(f"{duration!r} is not a duration of a second or more; write one like 90s, 10m or 1h30m")
    return seconds
