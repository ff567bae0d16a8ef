// Loading what the key may see, again and again, and showing it.

import { get, hasKey, setKey } from "./api.js";
import { conversationList, moveByArrows } from "./conversations.js";
import { byId, h, show } from "./dom.js";
import { conversationsOf } from "./figures.js";
import { clock, count, teamName } from "./format.js";
import { lookUp, merged, reveal } from "./lookup.js";
import { models, summary, teams } from "./overview.js";
import { timeline } from "./timeline.js";
import { usage } from "./usage.js";
import { PERIODS, USAGE_BY, currentView, linkTo } from "./view.js";
import { empty } from "./widgets.js";

const REFRESH_MS = 5000;
const SLOW_REFRESH_MS = 60_000;
const MAX_RECORDS = 2000;
const NOTHING = {
  fleet: null, records: null, refusals: null, found: null, usage: null,
  query: null, loadedAt: null, problem: null, isStale: false, needsKey: false,
};

let state = NOTHING;
let reasons = null;
let latestLoad = 0;
let timer = null;

const queryOf = ({ team, since }) => `${new URLSearchParams({ since, ...(team && { team }) })}`;
const usageQueryOf = ({ team, by }) => `${new URLSearchParams({ by: `team,${by}`, ...(team && { team }) })}`;
const wantedOf = (view) => view.request || view.conversation;
const needsLookup = (view, records) =>
  view.request || (view.conversation && !records?.some(({ id }) => id === view.conversation));
const isLoaded = (view) =>
  queryOf(view) === state.query &&
  usageQueryOf(view) === state.usage?.query &&
  (!needsLookup(view, state.records) || state.found?.id === wantedOf(view));

/** It reads all of a team's records, so what has been found is read less often. */
async function loadWanted(view, records) {
  if (!needsLookup(view, records)) return null;
  const { found: last } = state;
  const isFresh = last?.id === wantedOf(view) && last.records.length && Date.now() < last.at + SLOW_REFRESH_MS;
  return isFresh ? last : lookUp(wantedOf(view));
}

/** A team can have thousands of users, so those are read less often. */
async function loadUsage(view) {
  const query = usageQueryOf(view);
  const { usage: last } = state;
  if (view.by === "user" && last?.query === query && Date.now() < last.at + SLOW_REFRESH_MS) return last;
  return { query, by: view.by, at: Date.now(), rows: await get(`admin/usage?${query}`) };
}

async function loadFleet() {
  const access = await get("admin/teams");
  const [models, workers] = await Promise.all([get("admin/models"), access.admin ? get("admin/workers") : []]);
  return { ...access, models, workers };
}

/** After a failure, what was loaded before stays on show, unless it answered another query. */
async function refresh() {
  clearTimeout(timer);
  const load = ++latestLoad;
  const view = currentView();
  const query = queryOf(view);
  let next = { ...state, ...(query !== state.query && { records: null, refusals: null, query, loadedAt: null }) };
  next = { ...next, isStale: true, needsKey: false };
  if (usageQueryOf(view) !== state.usage?.query) next.usage = null;
  try {
    next = { ...next, fleet: await loadFleet(), isStale: false };
    reasons ??= await get("ui/reasons.json");
    next.records = await get(`admin/requests?${query}&limit=${MAX_RECORDS}&fair=true`);
    next.refusals = await get(`admin/refusals?${query}`);
    next.found = await loadWanted(view, next.records);
    next.usage = await loadUsage(view);
    next = { ...next, loadedAt: Date.now() / 1000, problem: null };
  } catch (error) {
    next.problem = error.message;
    if (error.status === 401) next = { ...NOTHING, needsKey: true, problem: hasKey() ? error.message : null };
  }
  if (load !== latestLoad) return;
  const now = currentView();
  if (query !== queryOf(now) || view.by !== now.by || wantedOf(view) !== wantedOf(now)) return refresh();
  state = next;
  if (state.needsKey) setKey("");
  else timer = setTimeout(refreshIfSeen, REFRESH_MS);
  render();
}

function refreshIfSeen() {
  if (!document.hidden && !state.needsKey) refresh();
}

function render() {
  const { fleet, records, refusals, loadedAt, problem, isStale, needsKey } = state;
  byId("sign-in").hidden = !needsKey;
  byId("dashboard").hidden = byId("controls").hidden = !fleet;
  show("key-problem", needsKey && problem);
  const stale = loadedAt ? ` These requests are as of ${clock(loadedAt)}.` : "";
  show("problem", !needsKey && problem && `${problem}${stale} The page keeps trying.`);
  show("freshness", loadedAt && !problem && `Updated ${clock(loadedAt)}`);
  if (needsKey) byId("key").focus();
  if (!fleet) {
    for (const id of ["team", "caller", "summary", "models", "teams", "conversations", "timeline", "usage"]) show(id);
    return;
  }

  const view = currentView();
  renderControls(fleet, view);
  show("coverage", records?.length === MAX_RECORDS && coverage(records));
  show("summary", summary(records));
  show("models", models(fleet, records, isStale));
  show("teams", teams(fleet, records, refusals, view.team));
  show("usage", usage(fleet, state.usage?.rows, state.usage?.by));
  renderConversations(records, view);
}

/** Each team has an equal share of the list, so it is those with the most that are cut. */
function coverage(records) {
  const byTeam = [...Map.groupBy(records, (record) => record.team)];
  const most = Math.max(...byTeam.map(([, own]) => own.length));
  const cut = byTeam.filter(([, own]) => own.length >= most - 1);
  const from = cut.map(([name, own]) => `${teamName(name)} from ${clock(own.at(-1).time)}`).join(", ");
  return `Only the newest ${count(MAX_RECORDS)} requests are counted, shared equally among teams: ${from}.`;
}

function renderControls(fleet, view) {
  const option = (value, text) => h("option", { value }, text);
  const names = new Set([...fleet.teams.map((team) => team.name), fleet.caller, view.team].filter(Boolean));
  show("team", option("", "All teams"), [...names].map((name) => option(name, teamName(name))));
  const keptS = Math.max(...fleet.models.map((model) => model.ttl));
  // A period is offered if the one before it does not cover all that is kept.
  const periods = [...PERIODS].filter(([value], at, all) => !at || all[at - 1][0] < keptS || value === view.since);
  show("since", periods.map(([value, period]) => option(value, `Last ${period}`)));
  show("by", USAGE_BY.map((name) => option(name, `By ${name}`)));
  for (const name of ["team", "since", "order", "by"]) {
    if (byId(name).value !== view[name]) byId(name).value = view[name];
  }
  // A link to another team's view would otherwise leave a team no way back to its own.
  byId("team").hidden = !view.team && !(fleet.admin && fleet.teams.length);
  byId("forget").hidden = !hasKey();
  show("caller", hasKey() && (fleet.admin ? "Admin key" : `Team ${fleet.caller}`));
}

function renderConversations(records, view) {
  const conversations = conversationsOf(records ?? [], view.order);
  const period = `in the last ${PERIODS.get(view.since)}`;
  const wanted = wantedOf(view) || conversations[0]?.id;
  const found = wanted && state.found?.id === wanted ? state.found.records : [];
  const selected = (found.length ? conversationsOf(merged(records ?? [], found)) : conversations).find(
    ({ id, turns }) => id === wanted || turns.some((turn) => turn.id === wanted),
  );
  const sought = view.request || (wanted !== selected?.id && wanted);
  // Otherwise each newer conversation would take the place of the one that is being read.
  if (selected && !wantedOf(view)) history.replaceState(null, "", linkTo({ conversation: selected.id }));

  if (!records) show("conversations", empty("The requests could not be read"));
  else if (!records.length) show("conversations", empty(`No requests ${period}`, "A request shows here once it ends."));
  else show("conversations", conversationList(conversations, conversations.find(({ id }) => id === selected?.id)));

  if (selected) show("timeline", timeline(selected, reasons, sought));
  else if (!wanted || !records) show("timeline", empty("No timeline", "It shows what each turn waited for."));
  else show("timeline", empty(`No record of ${wanted}`, "One is kept from a request's end, for checkpoints.ttl."));
  if (wanted && records) reveal(`${wanted} ${Boolean(selected)}`, { quietly: !wantedOf(view) });
}

function useKey(key) {
  setKey(key);
  state = { ...NOTHING, needsKey: state.needsKey };
  refresh();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  event.target.reset();
});
byId("lookup").addEventListener("submit", (event) => {
  event.preventDefault();
  reveal(null, { quietly: true });
  const link = linkTo({ request: byId("request").value.trim(), conversation: "" });
  if (link === location.hash) render();
  else location.hash = link;
});
byId("forget").addEventListener("click", () => {
  history.replaceState(null, "", location.pathname);
  byId("lookup").reset();
  useKey("");
  render();
});
for (const name of ["team", "since", "order", "by"]) {
  byId(name).addEventListener("change", ({ target }) => {
    location.hash = linkTo({ [name]: target.value, ...(name === "team" && { conversation: "", request: "" }) });
  });
}
byId("conversations").addEventListener("keydown", moveByArrows);
addEventListener("hashchange", () => (isLoaded(currentView()) ? render() : refreshIfSeen()));
document.addEventListener("visibilitychange", refreshIfSeen);
refresh();
