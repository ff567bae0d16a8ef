// Small pieces that several panels use.

import { h } from "./dom.js";
import { compact } from "./format.js";

const NEAR_LIMIT = 0.8;
export const PARTS = [
  ["reused", "Reused"],
  ["ahead", "Prefilled ahead"],
  ["waited", "Waited for"],
];

export const badge = (tone, text) => h(`span.badge.${tone}`, {}, text);
export const empty = (title, advice) => h("div.empty", {}, h("strong", {}, title), advice && h("p", {}, advice));
export const fill = (kind, share) => h(`span.${kind}`, { style: `width: ${(100 * Math.min(1, share)).toFixed(2)}%` });

/** The numbers always stand beside it, so a screen reader skips it. */
export const bar = (...fills) => h("span.bar", { "aria-hidden": "true" }, fills);

export const tokenBar = (parts, fullScale) =>
  bar(PARTS.map(([name]) => parts[name] > 0 && fill(name, parts[name] / fullScale)));

/** Red means that requests are refused. */
export function meter(used, limit, refuses = used >= limit) {
  if (!limit) return [compact(used), h("small.quiet", {}, "no limit")];
  const share = (used ?? 0) / limit;
  const kind = refuses ? "full" : share >= NEAR_LIMIT ? "waited" : "reused";
  return [compact(used), h("span.quiet", {}, ` of ${compact(limit)}`), bar(share > 0 && fill(kind, share))];
}
