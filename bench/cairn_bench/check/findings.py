"""What the probes found, as a table or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

Outcome = Literal["passed", "failed", "weak", "unjudged"]
"""`weak` is a miss that is the model's own. Like `unjudged`, it says nothing about the path."""


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str


@dataclass(frozen=True)
class Finding:
    probe: str
    outcome: Outcome
    detail: str


def failures(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.outcome == "failed"]


def row(finding: Finding) -> str:
    return f"{finding.probe:<13}{finding.outcome:<10}{finding.detail}"


def conclusion(findings: Sequence[Finding]) -> str:
    failed, passed = failures(findings), sum(finding.outcome == "passed" for finding in findings)
    tally = f"Of {len(findings)} probes, {passed} passed and {len(findings) - passed - len(failed)} gave no verdict."
    return f"Failed: {', '.join(one.probe for one in failed)}. {tally}" if failed else f"Passed. {tally}"


def as_json(model: str, findings: Sequence[Finding]) -> str:
    probes = [asdict(finding) for finding in findings]
    return json.dumps({"model": model, "passed": not failures(findings), "probes": probes}, indent=2)
