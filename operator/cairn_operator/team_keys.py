"""Teams and their Secrets in, catalog entries out. The operator and `cairn up` decide alike which keys count."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from cairn_crds.status import Problem
from cairn_crds.team import Team
from cairn_store.catalog import Limits, TeamEntry, key_digest

Values = Mapping[str, str]
"""A Secret's content, by the names of its values."""

MIN_KEY_LENGTH = 20
# Twenty random hex digits have about 15, and "passwordpasswordpassword" has 7.
_MIN_VARIETY = 10


class CheckedTeam(NamedTuple):
    entry: TeamEntry
    problems: list[Problem]
    """A problem names a Secret's value, and never quotes it."""


def check_teams(teams: Sequence[Team], secrets: Mapping[str, Values], admin_key: str = "") -> list[CheckedTeam]:
    """A bad key is left out, and the team's others still work. A key that teams share works for none of them."""
    holders: defaultdict[str, set[str]] = defaultdict(set)
    for team in teams:
        for key in secrets.get(team.spec.keys_secret_ref.name, {}).values():
            holders[key.strip()].add(team.metadata.name)
    return [_check(team, secrets.get(team.spec.keys_secret_ref.name), holders, admin_key.strip()) for team in teams]


def keep_keys(
    teams: Sequence[Team], checked: Sequence[CheckedTeam], errors: Mapping[str, str], before: Sequence[TeamEntry]
) -> list[CheckedTeam]:
    """A team whose Secret has an error keeps its keys. No team gains one, which may be in that Secret too."""
    had = {entry.name: _keys(entry) for entry in before}

    def keep(team: Team, entry: TeamEntry, problems: list[Problem]) -> CheckedTeam:
        secret, old, new = team.spec.keys_secret_ref.name, had.get(entry.name, {}), _keys(entry)
        keys = old if secret in errors else {digest: label for digest, label in new.items() if digest in old}
        if secret in errors:
            cause = f"The Secret {secret} cannot be read, so the team keeps the keys that it had: {errors[secret]}."
            problems = [Problem("SecretUnreadable", cause)]
        elif keys != new:
            cause = f"Its new keys count once the Secret {min(errors)} can be read, which may have one of them too."
            problems = [Problem("SecretUnreadable", cause), *problems]
        return CheckedTeam(replace(entry, key_digests=tuple(keys), key_names=tuple(keys.values())), problems)

    return [keep(team, *one) for team, one in zip(teams, checked, strict=True)]


def is_guessable(key: str) -> bool:
    """Too short, or made of repeats and of runs like 1234. No rule can tell that a key is random."""
    variety = {(first, second) for first, second in pairwise(key) if abs(ord(first) - ord(second)) > 1}
    return len(key) < MIN_KEY_LENGTH or len(variety) < _MIN_VARIETY


def _check(team: Team, values: Values | None, holders: Mapping[str, set[str]], admin_key: str) -> CheckedTeam:
    name, secret = team.metadata.name, team.spec.keys_secret_ref.name
    problems: list[Problem] = []
    labels: dict[str, str] = {}
    if values is None:
        advice = "Add it beside the Team, with a key in each value."
        problems.append(Problem("SecretMissing", f"The Secret {secret} is missing. {advice}"))
    elif not values:
        problems.append(Problem("NoKeys", f"The Secret {secret} has no values. Add a key to it."))
    for label, key in sorted((values or {}).items()):
        place = f"The value {label} of the Secret {secret}"
        if problem := _key_problem(place, key.strip(), holders[key.strip()] - {name}, admin_key):
            problems.append(problem)
        else:
            labels.setdefault(key_digest(key), label)
    limits = Limits(**team.spec.limits.model_dump())
    digests = tuple(sorted(labels))
    entry = TeamEntry(name, digests, tuple(team.spec.models), limits, tuple(labels[digest] for digest in digests))
    return CheckedTeam(entry, problems)


def _key_problem(place: str, key: str, others: set[str], admin_key: str) -> Problem | None:
    if not key:
        return Problem("KeyInvalid", f"{place} is empty. Write a key in it, or remove it.")
    if not (key.isascii() and key.isprintable()):
        return Problem("KeyInvalid", f"{place} does not fit in a header. Write one key in it, as one line of ASCII.")
    if key == admin_key:
        return Problem("KeyShared", f"{place} is the admin key, which no limit holds. Give the team a key of its own.")
    if is_guessable(key):
        advice = f"Write {MIN_KEY_LENGTH} or more random characters in it, as `cairn key new` does."
        return Problem("KeyGuessable", f"{place} is so short or so regular that it could be guessed. {advice}")
    if others:
        return Problem("KeyShared", f"{place} is also a key of the Team {min(others)}. Give each team keys of its own.")
    return None


def _keys(entry: TeamEntry) -> dict[str, str]:
    return dict(zip_longest(entry.key_digests, entry.key_names, fillvalue=""))
