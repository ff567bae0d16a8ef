"""Columns of text for a terminal."""

from collections.abc import Container, Sequence


def table(rows: Sequence[Sequence[str]], numeric: Container[int]) -> str:
    # A served name may hold any character, and a terminal would obey some.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        (cell.rjust(widths[at]) if at in numeric else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)
