"""`cairn usage`: requests and tokens as a table, JSON or CSV."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Literal
from urllib.parse import urlencode

import click

from cairn_cli.admin_client import read_admin
from cairn_cli.table import table
from cairn_store.usage import COUNTS

Row = dict[str, str | int]

# Where a spreadsheet could see a formula start: in some locales it splits at semicolons, also within quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def usage_report(url: str, by: str, filters: Mapping[str, str | None], form: Literal["table", "json", "csv"]) -> str:
    for name in ("since", "until"):
        if (filters[name] or "").isdigit():  # The router would take it for seconds.
            raise click.BadParameter("write a day like 2027-01-31, or a time ago like 7d", param_hint=f"--{name}")
    query = {"by": by} | {name: value for name, value in filters.items() if value is not None}
    rows = read_admin(url, f"usage?{urlencode(query)}", list[Row], "usage")
    if form == "json":
        return json.dumps(rows, indent=2)
    dimensions = list(dict.fromkeys(map(str.strip, by.split(","))))
    return as_csv(rows, dimensions) if form == "csv" else _as_table(rows, dimensions)


def as_csv(rows: Sequence[Row], dimensions: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*dimensions, *COUNTS])
    for row in rows:
        labels = (_FORMULA.sub(r"\1'", str(row[name])) for name in dimensions)
        writer.writerow([*labels, *(row[name] for name in COUNTS)])
    return text.getvalue().removesuffix("\n")


def _as_table(rows: Sequence[Row], dimensions: Sequence[str]) -> str:
    if not rows:
        return "There is no usage in these days. Without --since, they start on the first of the month, in UTC."
    lines = [[name.removesuffix("_tokens").upper() for name in (*dimensions, *COUNTS)]]
    lines += [[*(str(row[name]) or "-" for name in dimensions), *(f"{row[name]:,}" for name in COUNTS)] for row in rows]
    totals = (f"{sum(int(row[name]) for row in rows):,}" for name in COUNTS)
    lines.append(["TOTAL", *[""] * (len(dimensions) - 1), *totals])
    return table(lines, numeric=range(len(dimensions), len(lines[0])))
