// What is being looked at. It is kept in the URL's fragment, so that it can be reloaded and shared.

export const PERIODS = new Map([
  ["300", "5 minutes"],
  ["3600", "hour"],
  ["21600", "6 hours"],
  ["86400", "24 hours"],
]);
export const USAGE_BY = ["model", "key", "user", "day"];
const DEFAULTS = { team: "", since: "3600", order: "newest", by: "model", conversation: "", request: "" };

export function currentView() {
  const given = new URLSearchParams(location.hash.slice(1));
  const view = Object.fromEntries(Object.entries(DEFAULTS).map(([name, value]) => [name, given.get(name) ?? value]));
  if (!PERIODS.has(view.since)) view.since = DEFAULTS.since;
  if (view.order !== "slowest") view.order = DEFAULTS.order;
  if (!USAGE_BY.includes(view.by)) view.by = DEFAULTS.by;
  return view;
}

export function linkTo(changes) {
  const view = Object.entries({ ...currentView(), ...changes });
  return `#${new URLSearchParams(view.filter(([name, value]) => value !== DEFAULTS[name]))}`;
}
