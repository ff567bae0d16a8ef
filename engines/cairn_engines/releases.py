"""The releases of an engine that Cairn is tested with. Pure."""

import re
from typing import NamedTuple

Release = tuple[int, int]


def release_of(version: str) -> Release | None:
    found = re.match(r"(\d{1,6})\.(\d{1,6})", version)
    return (int(found[1]), int(found[2])) if found else None


class Supported(NamedTuple):
    engine: str
    oldest: Release
    newest: Release

    def note(self, version: str) -> str:
        """Nothing for a release within the range."""
        if (release := release_of(version)) and self.oldest <= release <= self.newest:
            return ""
        span = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (self.oldest, self.newest)))
        return (
            f"It runs {self.engine} {version[:40] or 'of an unknown release'}, and Cairn supports {span}. "
            "Cairn's kernels are off there, and the other features are on unless named here, but untested."
        )
