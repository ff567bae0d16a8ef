// The panels at the top: headline figures, models with their workers, and teams. `records` is null when unknown.

import { h } from "./dom.js";
import { failed, firstTokenQuantile, missed, partsOf, peakUsage, waitedOverFloor } from "./figures.js";
import { ADMIN, clock, compact, count, dotted, percent, plural, ratio, seconds, teamName } from "./format.js";
import { badge, empty, meter } from "./widgets.js";

const LIMITS = [
  ["requestsPerMinute", "Requests"],
  ["uncachedInputTokensPerMinute", "Uncached input"],
  ["outputTokensPerMinute", "Output tokens"],
  ["concurrentRequests", "At once"],
];

export function summary(records) {
  const known = records ?? [];
  const parts = partsOf(known);
  const misses = known.filter(missed).length;
  const tile = (title, value, note) =>
    h("div.card", {}, h("dt", {}, title), h("dd.figure", {}, value), h("dd.quiet", {}, note));
  return [
    tile(
      "Requests",
      count(records?.length),
      records && `${count(misses)} missed the cache, ${count(known.filter(failed).length)} failed`,
    ),
    tile(
      "Prompt tokens not waited for",
      percent(parts && 1 - parts.waited / parts.prompt),
      parts && `${compact(parts.reused)} reused, ${compact(parts.ahead)} prefilled ahead`,
    ),
    tile("Waited ÷ floor", ratio(waitedOverFloor(known)), "At 1.00, turns wait only for new tokens"),
    tile(
      "Median time to first token",
      seconds(firstTokenQuantile(known, 0.5)),
      known.length > 0 && `95% within ${seconds(firstTokenQuantile(known, 0.95))}`,
    ),
  ];
}

/** `isStale` means that the router no longer answers, so nothing is known to be ready. */
export function models({ models, workers, admin }, records, isStale) {
  if (!models.length) {
    return admin
      ? empty("No model is served", "Apply a ModelDeployment.")
      : empty("No model is served for this team", "Its Team's spec.models names those that it may use.");
  }
  const requests = (matches) => records && plural(records.filter(matches).length, "request");
  const workerRow = (worker) =>
    h("li.worker", { "data-key": worker.name },
      h("span", { title: `${worker.url} ${worker.revision}` },
        worker.name,
        h("small.quiet", {}, dotted(worker.role, requests((record) => ranOn(record, worker)))),
      ),
      isStale ? badge("plain", "Unknown") : workerState(worker),
      worker.restarts > 0 &&
        h("p.warn", {}, `${plural(worker.restarts, "restart")}, the last at ${clock(worker.restarted)}`),
      worker.note && h("p.quiet", {}, worker.note),
    );
  const modelRow = (model) =>
    h("li.model", { "data-key": model.name },
      h("div", {},
        h("h3", {}, model.name),
        h("span.quiet", {}, dotted(
          model.aliases.length > 0 && `also ${model.aliases.join(", ")}`,
          !admin && requests((record) => record.model === model.name),
        )),
        isStale ? badge("plain", "Unknown") : modelState(model),
      ),
      h("ul", { "aria-label": "Workers" }, workers.filter((worker) => worker.model === model.name).map(workerRow)),
    );
  return h("ul", {}, models.map(modelRow));
}

const ranOn = (record, { name }) => record.worker === name || record.prefill_worker === name;

const modelState = ({ ready }) => (ready ? badge("good", "Serving") : badge("bad", "No ready worker"));

function workerState({ ready, state, waiting }) {
  if (state === "draining") return badge("plain", "Draining");
  if (!ready) return badge("bad", "Not ready");
  if (state === "candidate") return badge("plain", "Candidate");
  return waiting ? badge("warn", `${count(waiting)} waiting`) : badge("good", "Ready");
}

export function teams(fleet, records, refusals, only) {
  const byTeam = Map.groupBy(records ?? [], (record) => record.team);
  const refused = Map.groupBy(refusals ?? [], (one) => one.team);
  const admin = byTeam.has(ADMIN) || refused.has(ADMIN) ? [{ name: ADMIN, models: ["*"], limits: {} }] : [];
  const shown = [...fleet.teams, ...admin].filter((team) => !only || team.name === only);
  if (!shown.length) return empty("No team to show", "A Team gives its keys their own models, limits and cache.");
  const row = (team) => {
    const own = refused.get(team.name) ?? [];
    const refuses = (name) => own.some(({ limit }) => limit === name);
    const usage = records && peakUsage(byTeam.get(team.name) ?? []);
    const models = team.models.includes("*") ? "all models" : team.models.join(", ") || "no models";
    const keys = "keys" in team ? plural(team.keys, "key") : null;
    return h("tr", { "data-key": team.name },
      h("th", { scope: "row" },
        teamName(team.name),
        h("small.quiet", {}, dotted(models, keys)),
        own.map(({ limit, requests }) => h("small.bad", {}, `${count(requests)} got 429 for ${limit}`)),
      ),
      LIMITS.map(([name, title]) =>
        h("td", { "data-title": title }, meter(usage?.[name], team.limits[name], refuses(name))),
      ),
    );
  };
  const titles = ["Team", ...LIMITS.map(([, title]) => title)];
  return h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", {}, shown.toSorted((one, other) => refused.has(other.name) - refused.has(one.name)).map(row)),
  );
}
