// Finding one request by its id, however old, and bringing it into view.

import { get } from "./api.js";
import { byId } from "./dom.js";

const ALL_TIME_S = 10 ** 9;
const MAX_TURNS = 2000;

let revealed = null;

/** The records of its conversation, the newest first, or why there are none. */
export async function lookUp(id) {
  let record;
  try {
    record = await get(`admin/requests/${encodeURIComponent(id)}`);
  } catch (error) {
    if (error.status !== 404) throw error;
    return { id, records: [], at: Date.now() };
  }
  const { team, conversation } = record;
  const query = new URLSearchParams({ team, conversation, since: ALL_TIME_S, limit: MAX_TURNS });
  // Its team may have been deleted since.
  const turns = conversation ? await get(`admin/requests?${query}`).catch(() => []) : [];
  return { id, records: merged([record], turns), at: Date.now() };
}

export const merged = (...lists) =>
  [...new Map(lists.flat().map((record) => [record.id, record])).values()].sort((a, b) => b.time - a.time);

/** Once for each target, so that a refresh does not move the page. */
export function reveal(target, { quietly = false } = {}) {
  if (target === revealed) return;
  revealed = target;
  if (quietly) return;
  const turn = byId("timeline").querySelector("li[aria-current=true] details");
  if (turn) turn.open = true;
  const element = turn ?? byId("timeline").firstElementChild;
  const { top, bottom } = element.getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) element.scrollIntoView({ block: turn ? "center" : "start" });
}
