"""The name that usage gives a caller's user."""

import pytest

from cairn_router.protocol.end_user import MAX_USER_BYTES, end_user


@pytest.mark.parametrize(
    ("document", "name"),
    [({"user": "Zoë"}, "Zoë"), ({"user": 7}, "7"), ({"user": None, "metadata": "ann"}, ""), ({}, "")],
)
def test_it_is_kept_as_given(document, name):
    assert end_user(document) == name


@pytest.mark.parametrize("start", ["a" * 64, "é" * 10_000, "\x1b[2J\n"], ids=["long", "wide", "control"])
def test_odd_ones_are_short_and_printable_and_stay_apart(start):
    names = {end_user({"user": start + end}) for end in "ab"}
    assert [len(name.encode()) <= MAX_USER_BYTES and name.isprintable() for name in names] == [True, True]
