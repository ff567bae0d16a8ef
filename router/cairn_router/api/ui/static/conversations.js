// The list of conversations. It is one stop for Tab, and the arrow keys move through it.

import { h } from "./dom.js";
import { failed, missed, partsOf } from "./figures.js";
import { clock, count, plural, seconds, teamName } from "./format.js";
import { linkTo } from "./view.js";
import { badge, tokenBar } from "./widgets.js";

export function conversationList(conversations, selected) {
  const tabStop = selected ?? conversations[0];
  return h("ul", {}, conversations.map((one) => entry(one, one === selected, one === tabStop)));
}

function entry({ id, team, model, turns, longestWait }, isSelected, isTabStop) {
  const parts = partsOf(turns);
  const failures = turns.filter(failed).length;
  const misses = turns.filter(missed).length;
  const href = linkTo({ conversation: id, request: "" });
  const link = { href, "aria-current": isSelected, tabindex: isTabStop ? 0 : -1 };
  return h("li", { "data-key": id },
    h("a", link,
      h("span.name", {}, h("strong", {}, teamName(team)), h("span.quiet", {}, ` ${model}`)),
      h("span.quiet", {}, clock(turns.at(-1).time)),
      h("span.quiet", {}, `${plural(turns.length, "turn")} · longest wait ${seconds(longestWait)}`),
      h("span", {},
        failures > 0 && badge("bad", `${count(failures)} failed`),
        misses > 0 && badge("warn", `${count(misses)} missed`),
      ),
      parts && tokenBar(parts, parts.prompt),
    ),
  );
}

export function moveByArrows(event) {
  const item = event.target.closest("li");
  if (!item || event.altKey || event.ctrlKey || event.metaKey) return;
  const targets = {
    ArrowDown: item.nextElementSibling,
    ArrowUp: item.previousElementSibling,
    Home: item.parentElement.firstElementChild,
    End: item.parentElement.lastElementChild,
  };
  if (!(event.key in targets)) return;
  event.preventDefault();
  const link = targets[event.key]?.querySelector("a");
  if (!link) return;
  link.focus();
  location.replace(link.href);
}
