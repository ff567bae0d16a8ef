// This month's usage: each team's total beside its budget, and its largest rows. `rows` is null when unknown.

import { h } from "./dom.js";
import { count, plural, teamName } from "./format.js";
import { empty, meter } from "./widgets.js";

const MAX_ROWS = 31;
const COUNTS = [
  ["requests", "Requests"],
  ["cached_tokens", "Cached input"],
  ["computed_tokens", "Computed input"],
  ["output_tokens", "Output"],
];
const CHARGED = "Computed and output";

const charged = (row) => row.computed_tokens + row.output_tokens;
const sumOf = (rows) =>
  Object.fromEntries(COUNTS.map(([name]) => [name, rows.reduce((sum, row) => sum + row[name], 0)]));

export function usage(fleet, rows, by) {
  if (!rows) return empty("The usage could not be read");
  if (!rows.length) return empty("No usage this month", "A request counts once it ends.");
  const line = (title, row, last) =>
    h("tr", {},
      title,
      COUNTS.map(([name, label]) => h("td", { "data-title": label }, count(row[name]))),
      h("td", { "data-title": CHARGED }, last),
    );
  const part = (title, row) => line(h("th.quiet", { scope: "row" }, title), row, count(charged(row)));
  const group = ([name, own]) => {
    const total = sumOf(own);
    const budget = fleet.teams.find((team) => team.name === name)?.limits.tokensPerMonth;
    const sorted = by === "day" ? own : own.toSorted((one, other) => charged(other) - charged(one));
    const rest = sorted.slice(MAX_ROWS);
    return h("tbody", { "data-key": name },
      line(h("th", { scope: "rowgroup" }, teamName(name)), total, meter(charged(total), budget)),
      sorted.slice(0, MAX_ROWS).map((row) => part(row[by] || `No ${by}`, row)),
      rest.length > 0 && part(plural(rest.length, `more ${by}`), sumOf(rest)),
    );
  };
  const titles = [`Team and ${by}`, ...COUNTS.map(([, title]) => title), CHARGED];
  return h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)))),
    [...Map.groupBy(rows, (row) => row.team)].map(group),
  );
}
