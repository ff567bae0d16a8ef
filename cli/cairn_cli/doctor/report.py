"""Findings, and the file that they go to."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, TextIO

import click

Outcome = Literal["passed", "warning", "failed", "unknown", "note"]

# A shorter value is no key, and hiding it would mangle figures and words.
_MIN_SECRET = 8


class Finding(NamedTuple):
    topic: str
    outcome: Outcome
    detail: str
    table: str = ""


class CannotTell(Exception):
    """Something could not be read, or is not understood."""


class Report:
    """Markdown, written as it is found, so that an interrupted run leaves a report too."""

    def __init__(self, file: TextIO, secrets: Iterable[str]) -> None:
        self._file = file
        # No finding is made from a secret. But other programs' errors are quoted, and they may hold one.
        words = {word for secret in secrets for word in secret.split() if len(word) >= _MIN_SECRET}
        self._secrets = sorted(words, key=len, reverse=True)
        self.counts: Counter[Outcome] = Counter()

    def write(self, text: str) -> None:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        print(text, file=self._file, flush=True)
        click.echo(text)

    def section(self, title: str, findings: Iterable[Finding] = ()) -> None:
        self.write(f"\n## {title}\n")
        for finding in findings:
            self.add(finding)

    def add(self, finding: Finding) -> None:
        self.counts[finding.outcome] += 1
        self.write(f"- {finding.outcome:<8}{finding.topic}: {' '.join(finding.detail.split())}")
        if finding.table:
            self.write(f"\n{finding.table}\n")

    def conclude(self) -> None:
        tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(self.counts.items()) if outcome != "note")
        self.write(f"\nIn all: {tally or 'nothing was judged'}.")


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:,.0f} MiB"
