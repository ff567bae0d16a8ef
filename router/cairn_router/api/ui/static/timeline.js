// One conversation, turn by turn.

import { h } from "./dom.js";
import { CLIENT_LEFT, partsOf, reasonOf, toneOf } from "./figures.js";
import { clock, count, plural, seconds, teamName } from "./format.js";
import { PARTS, badge, bar, fill, tokenBar } from "./widgets.js";

const LONG_QUEUE_S = 1;
const KINDS = { first: "Opening", user: "User turn", tool: "Tool step" };
const PHASES = {
  routing: "Routing",
  room: "Waiting for room",
  queue: "Queue",
  transfer: "Transfer",
  prefill: "Prefill",
  decode: "Decode",
  total: "Total",
};

export function timeline({ id, team, model, turns }, reasons, sought) {
  const fullScale = Math.max(1, ...turns.map((record) => record.prompt_tokens ?? 0));
  const legend = PARTS.map(([name, title]) => h("span.number", {}, h(`i.${name}`, {}), title));
  return [
    h("header", {},
      h("h2", {}, "Timeline"),
      h("p.quiet", {}, `${teamName(team)} · ${model} · ${plural(turns.length, "turn")} · `, h("code", {}, id)),
    ),
    turns[0].id !== id && h("p.notice", {}, "Its earlier turns are outside this period, or have expired."),
    h("div.columns", { "aria-hidden": "true" },
      h("span", {}, "Turn"), h("span", {}, "Prompt tokens"), legend,
      h("span.number", {}, "First token"), h("span", {}, "Cause"),
    ),
    h("ol", { "data-key": id }, turns.map((record) => turn(record, fullScale, reasons, record.id === sought))),
  ];
}

function turn(record, fullScale, reasons, isSought) {
  const [parts, tone, reason] = [partsOf([record]), toneOf(record), reasons[reasonOf(record)]];
  const { prompt_tokens: prompt, seconds: { room, queue, first_token: firstToken } } = record;
  const number = (name, title, text) =>
    h("span.number", {}, h("span.title", {}, `${title} `), h("span", { "data-figure": name }, text));
  const remarks = [
    ending(record),
    !record.limit && !["hit", "first-turn"].includes(reasonOf(record)) && inWords(reason, record),
    ...Object.entries({ room, queue }).map(
      ([name, waited]) => waited >= LONG_QUEUE_S && waited > firstToken / 2 && inWords(reasons[name], record),
    ),
  ].filter(Boolean);
  return h("li", { "data-key": record.id, "aria-current": isSought },
    h("details", {},
      h("summary", {},
        h("span.when", {}, KINDS[record.turn], h("span.quiet", {}, ` ${clock(record.time)}`)),
        parts ? tokenBar(parts, fullScale) : bar(prompt && fill("uncounted", prompt / fullScale)),
        PARTS.map(([name, title]) => number(name, title, count(parts?.[name]))),
        number("first-token", "First token", seconds(firstToken)),
        h("span.cause", {}, badge(tone, record.limit ? "Over a limit" : reason.label)),
        remarks.length > 0 && h("span.remark", {}, remarks.join(" ")),
      ),
      facts(record),
    ),
  );
}

function ending({ status, limit, waited_tokens: waited, seconds: { total } }) {
  if (limit) return `It was refused with status ${status}, by the limit ${limit}.`;
  if (status === 200) return waited === null && "Its engine does not count cached tokens.";
  return `${status === CLIENT_LEFT ? "Its client left" : `It failed with status ${status}`} after ${seconds(total)}.`;
}

function inWords({ sentence, advice }, record) {
  const change = record.changed_message;
  const names = {
    message: change && `messages[${change.index}] (${change.role})`,
    worker: record.home_worker ?? record.worker,
    previous: record.previous_worker ?? "its worker",
  };
  return `${sentence.replace(/\{(\w+)\}/g, (_, name) => names[name])} ${advice}`;
}

function facts(record) {
  const phases = Object.entries(PHASES).filter(([name]) => record.seconds[name] !== null);
  const rows = [
    ["Request", h("code", {}, record.id)],
    ["Caller's id", record.client_request_id],
    ["Trace", record.trace_id && h("code", {}, record.trace_id)],
    ["Cause", reasonOf(record) === "new-tokens" && (record.detail ?? record.cause)],
    ["Worker", record.worker],
    ["Prefill worker", record.prefill_worker],
    ["Prompt tokens", count(record.prompt_tokens)],
    ["New tokens (floor)", count(record.floor_tokens)],
    ["Output tokens", count(record.completion_tokens)],
    ["Tokens transferred", record.transferred_tokens && count(record.transferred_tokens)],
    ["Replies restored", record.restored_messages && count(record.restored_messages)],
  ];
  const fact = ([title, value]) => value && h("div", {}, h("dt.quiet", {}, title), h("dd", {}, value));
  const times = phases.map(([name, title]) => [title, seconds(record.seconds[name])]);
  return [h("dl.facts", {}, rows.map(fact)), h("dl.facts", {}, times.map(fact))];
}
