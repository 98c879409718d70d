// The recent requests, and where the chosen one left the cache.

import { bar, byId, count, duration, html, oneLine, percent, plural } from "./dom.js";
import { release, withArrows } from "./focus.js";

const list = withArrows(byId("visits"));
const rows = new Map(); // by the request's number
let shownDeparture = "";

const EXPLANATIONS = {
  disabled: () => "The cache is off (--disable-radix-cache).",
  whole: ({ num_cached: numCached, num_matched: numMatched }) =>
    numCached < numMatched ? "" : "The last token is always computed, so that is a full hit.",
  scored: () => "It asked for logprobs or hidden states from there on, and those are not cached.",
  forked: ({ num_matched: position, num_rivals: numRivals }) =>
    `It left the nearest cached prompt at token ${count(position)}` +
    (numRivals > 1 ? `, where the cache has ${count(numRivals)} other ways to go on.` : "."),
  extended: ({ num_matched: position }) =>
    position
      ? `No other cached prompt goes on from token ${count(position)}: the rest was new, or evicted.`
      : "Nothing that it starts with was cached when it began.",
};

function quotation(name, className, before, after) {
  const common = html("span", "common", html("bdi", "", oneLine(before)));
  return html("div", "quotation", html("span", "name", name), common, html("mark", className, oneLine(after)));
}

function drawDeparture(departure) {
  if (shownDeparture === JSON.stringify(departure)) return; // so that selected text stays selected
  shownDeparture = JSON.stringify(departure);
  if (!departure) return byId("departure").replaceChildren(html("p", "empty", "No request has come yet."));
  const { num_cached: numCached, num_matched: numMatched, num_tokens: numTokens, before, after, rival } = departure;
  const hit = `${count(numCached)} of ${plural(numTokens, "token")} were cached. `;
  const lost =
    numCached < numMatched
      ? `It matched ${count(numMatched - numCached)} more, but this model had no state or window there to resume from. `
      : "";
  const parts = [html("p", "", html("b", "", hit), lost, EXPLANATIONS[departure.reason](departure))];
  if (after !== null) parts.push(quotation("This", "ours", before, after));
  if (rival !== null) parts.push(quotation("Cached", "theirs", before, rival));
  byId("departure").replaceChildren(...parts);
}

function cells(visit) {
  const { num_cached: numCached, num_tokens: numTokens } = visit;
  const share = numCached / numTokens;
  return [
    html("span", "number", `#${visit.number}`),
    visit.quote === null
      ? html("span", "text hidden", "text not shown")
      : html("span", "text", html("bdi", "", oneLine(visit.quote))),
    html("span", "hit", bar(share), percent(share)),
    html("span", "figure", `${count(numTokens)} tok`),
    html("span", "figure latency", duration(visit.first_token_s)),
  ];
}

function row(visit, choose) {
  const button = html("button", "visit", ...cells(visit));
  button.title = visit.rid ?? "";
  button.tabIndex = -1;
  button.addEventListener("click", () => choose(visit.number));
  return button;
}

export function clearRequests() {
  release(list, list);
  list.replaceChildren();
  rows.clear();
}

/** Rows come and go, but are never made again, so that one with the focus keeps it. */
function drawList(visits, choose) {
  const gone = [...rows].filter(([number]) => !visits.some((visit) => visit.number === number));
  if (gone.some(([, button]) => button.matches(":focus-visible"))) return;
  for (const [number, button] of gone) {
    button.remove();
    rows.delete(number);
  }
  for (const visit of visits.filter(({ number }) => !rows.has(number))) {
    rows.set(visit.number, row(visit, choose));
    list.prepend(rows.get(visit.number));
  }
}

/** The list stands still under the pointer, and while one is chosen. */
export function drawRequests({ visits, departure }, isChosen, choose) {
  const isHeld = isChosen || (list.matches(":hover") && matchMedia("(hover)").matches);
  if (!(isHeld && rows.size)) drawList(visits, choose);
  for (const [number, button] of rows) button.ariaPressed = number === departure?.number;
  drawDeparture(departure);
}
