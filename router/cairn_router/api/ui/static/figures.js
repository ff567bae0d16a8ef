// Figures from request records. Pure.

export const CLIENT_LEFT = 499;
const MANY_TOKENS = 500;

export const sum = (items, valueOf) => items.reduce((total, item) => total + (valueOf(item) ?? 0), 0);
export const failed = (record) => record.status !== 200 && record.status !== CLIENT_LEFT;
export const waitOf = ({ seconds }) => seconds.first_token ?? seconds.total;
const counted = (record) => record.prompt_tokens !== null && record.waited_tokens !== null;

/** A key of reasons.json. `reason_of` in reasons.py must agree. */
export function reasonOf(record) {
  if (record.cause === null) return record.status === CLIENT_LEFT ? "left-waiting" : "no-worker";
  if (failed(record) && record.seconds.first_token === null) return record.status < 500 ? "refused" : "worker-failed";
  return waitedForNewTokens(record) ? "new-tokens" : (record.detail ?? record.cause);
}

function waitedForNewTokens({ cause, waited_tokens: waited, floor_tokens: fresh, seconds }) {
  if (cause === "hit" || cause === "first-turn" || !waited || !(fresh >= MANY_TOKENS)) return false;
  const share = Math.min(1, fresh / waited);
  return share > 0.5 && (seconds.transfer ?? 0) <= (seconds.prefill ?? 0) * (2 * share - 1);
}

export function toneOf(record) {
  if (failed(record)) return "bad";
  return { hit: "good", "first-turn": "plain", "new-tokens": "plain" }[reasonOf(record)] ?? "warn";
}

export const missed = (record) => !failed(record) && ![null, "hit", "first-turn"].includes(record.cause);

/** The three parts that prompts add up to, or null if no engine counted them. */
export function partsOf(records) {
  const known = records.filter(counted);
  if (!known.length) return null;
  const prompt = sum(known, (record) => record.prompt_tokens);
  const waited = sum(known, (record) => record.waited_tokens);
  const ahead = sum(known, (record) => Math.min(record.ahead_tokens, record.prompt_tokens - record.waited_tokens));
  return { prompt, reused: prompt - waited - ahead, ahead, waited };
}

export function waitedOverFloor(records) {
  const later = records.filter((record) => record.turn !== "first" && counted(record));
  return sum(later, (record) => record.waited_tokens) / sum(later, (record) => record.floor_tokens);
}

export function firstTokenQuantile(records, quantile) {
  const times = records.map((record) => record.seconds.first_token).filter((time) => time !== null);
  return times.sort((a, b) => a - b)[Math.ceil(quantile * times.length) - 1];
}

/** The most that the amounts of overlapping `[start, end, amount]` spans add up to. */
function peak(spans) {
  const steps = spans.flatMap(([start, end, amount]) => [[start, amount ?? 0], [end, -(amount ?? 0)]]);
  let [level, most] = [0, 0];
  for (const [, step] of steps.sort((a, b) => a[0] - b[0] || a[1] - b[1])) most = Math.max(most, (level += step));
  return most;
}

/** By the name of each limit. Like the quotas, it counts a request as it arrives and its tokens as it ends. */
export function peakUsage(records) {
  const end = (record) => record.time + record.seconds.total;
  const perMinute = (timeOf, amountOf) => peak(records.map((one) => [timeOf(one), timeOf(one) + 60, amountOf(one)]));
  return {
    requestsPerMinute: perMinute((record) => record.time, () => 1),
    uncachedInputTokensPerMinute: perMinute(end, (record) => record.waited_tokens ?? record.prompt_tokens),
    outputTokensPerMinute: perMinute(end, (record) => record.completion_tokens),
    concurrentRequests: peak(records.map((record) => [record.time, end(record), 1])),
  };
}

/** From records with the newest first. A request that reached no worker stands alone. */
export function conversationsOf(records, order) {
  const groups = Map.groupBy(records, (record) => record.conversation ?? record.id);
  const conversations = [...groups].map(([id, turns]) => ({
    id,
    team: turns[0].team,
    model: turns[0].model,
    turns: turns.toReversed(),
    longestWait: Math.max(...turns.map(waitOf)),
  }));
  return order === "slowest" ? conversations.sort((a, b) => b.longestWait - a.longestWait) : conversations;
}
