// Loading what the key may see, again and again, and showing it.

import { get, hasKey, setKey } from "./api.js";
import { conversationList, moveByArrows } from "./conversations.js";
import { byId, h, show } from "./dom.js";
import { conversationsOf } from "./figures.js";
import { clock, count, teamName } from "./format.js";
import { models, summary, teams } from "./overview.js";
import { timeline } from "./timeline.js";
import { usage } from "./usage.js";
import { PERIODS, USAGE_BY, currentView, linkTo } from "./view.js";
import { empty } from "./widgets.js";

const REFRESH_MS = 5000;
const USERS_REFRESH_MS = 60_000;
const MAX_RECORDS = 2000;
const NOTHING = {
  fleet: null, records: null, usage: null, query: null, loadedAt: null, problem: null, needsKey: false,
};

let state = NOTHING;
let reasons = null;
let latestLoad = 0;
let timer = null;

const queryOf = ({ team, since }) => `${new URLSearchParams({ since, limit: MAX_RECORDS, ...(team && { team }) })}`;
const usageQueryOf = ({ team, by }) => `${new URLSearchParams({ by: `team,${by}`, ...(team && { team }) })}`;
const isLoaded = (view) => queryOf(view) === state.query && usageQueryOf(view) === state.usage?.query;

/** A team can have thousands of users, so those are read less often. */
async function loadUsage(view) {
  const query = usageQueryOf(view);
  const { usage: last } = state;
  if (view.by === "user" && last?.query === query && Date.now() < last.at + USERS_REFRESH_MS) return last;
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
  let next = { ...state, ...(query !== state.query && { records: null, query, loadedAt: null }), needsKey: false };
  if (usageQueryOf(view) !== state.usage?.query) next.usage = null;
  try {
    next.fleet = await loadFleet();
    reasons ??= await get("ui/reasons.json");
    next.records = await get(`admin/requests?${query}`);
    next.usage = await loadUsage(view);
    next = { ...next, loadedAt: Date.now() / 1000, problem: null };
  } catch (error) {
    next.problem = error.message;
    if (error.status === 401) next = { ...NOTHING, needsKey: true, problem: hasKey() ? error.message : null };
  }
  if (load !== latestLoad) return;
  if (query !== queryOf(currentView()) || view.by !== currentView().by) return refresh();
  state = next;
  if (state.needsKey) setKey("");
  else timer = setTimeout(refreshIfSeen, REFRESH_MS);
  render();
}

function refreshIfSeen() {
  if (!document.hidden && !state.needsKey) refresh();
}

function render() {
  const { fleet, records, loadedAt, problem, needsKey } = state;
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
  const cutAt = records?.length === MAX_RECORDS && clock(records.at(-1).time);
  show("coverage", cutAt && `Only the newest ${count(MAX_RECORDS)} requests are counted, from ${cutAt}.`);
  show("summary", summary(records));
  show("models", models(fleet, records));
  show("teams", teams(fleet, records, view.team));
  show("usage", usage(fleet, state.usage?.rows, state.usage?.by));
  renderConversations(records, view);
}

function renderControls(fleet, view) {
  const option = (value, text) => h("option", { value }, text);
  const names = new Set([...fleet.teams.map((team) => team.name), fleet.caller, view.team].filter(Boolean));
  show("team", option("", "All teams"), [...names].map((name) => option(name, teamName(name))));
  show("since", [...PERIODS].map(([value, period]) => option(value, `Last ${period}`)));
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
  const wanted = view.conversation || conversations[0]?.id;
  const selected = conversations.find(({ id, turns }) => id === wanted || turns.some((turn) => turn.id === wanted));
  // Otherwise each newer conversation would take the place of the one that is being read.
  if (selected && !view.conversation) history.replaceState(null, "", linkTo({ conversation: selected.id }));

  if (!records) show("conversations", empty("The requests could not be read"));
  else if (!records.length) show("conversations", empty(`No requests ${period}`, "A request shows here once it ends."));
  else show("conversations", conversationList(conversations, selected));

  if (selected) show("timeline", timeline(selected, reasons));
  else if (!wanted || !records) show("timeline", empty("No timeline", "It shows what each turn waited for."));
  else show("timeline", empty(`No conversation ${wanted} ${period}`, "Choose another, or a longer period."));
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
byId("forget").addEventListener("click", () => {
  history.replaceState(null, "", location.pathname);
  useKey("");
  render();
});
for (const name of ["team", "since", "order", "by"]) {
  byId(name).addEventListener("change", ({ target }) => {
    location.hash = linkTo({ [name]: target.value, ...(name === "team" && { conversation: "" }) });
  });
}
byId("conversations").addEventListener("keydown", moveByArrows);
addEventListener("hashchange", () => (isLoaded(currentView()) ? render() : refreshIfSeen()));
document.addEventListener("visibilitychange", refreshIfSeen);
refresh();
