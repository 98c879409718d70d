// The recent requests, and where the chosen one left the cache.

import { bar, byId, count, duration, html, oneLine, percent, plural } from "./dom.js";

const rows = new Map(); // by the request's number. They last, so that focus and clicks do.
let shownDeparture = "";

const EXPLANATIONS = {
  unstarted: () => "It has not been read.",
  disabled: () => "The cache is off (--disable-radix-cache).",
  whole: () => "The last token is always computed, so that is a full hit.",
  scored: () => "It asked for logprobs or hidden states from there on, and those are not cached.",
  forked: ({ num_cached: position, num_rivals: numRivals }) =>
    `It left the nearest cached prompt at token ${count(position)}` +
    (numRivals > 1 ? `, where ${count(numRivals)} others fork too.` : "."),
  extended: ({ num_cached: position }) =>
    position
      ? `No other cached prompt goes on from token ${count(position)}: the rest was new, or evicted.`
      : "No other prompt under its cache salt is cached.",
};

function quotation(name, className, before, after) {
  const common = html("span", "common", html("bdi", "", oneLine(before)));
  return html("div", "quotation", html("span", "name", name), common, html("mark", className, oneLine(after)));
}

function drawDeparture(departure) {
  if (shownDeparture === (shownDeparture = JSON.stringify(departure))) return; // keeps a selection
  if (!departure) return byId("departure").replaceChildren(html("p", "empty", "No request has come yet."));
  const { num_cached: numCached, num_tokens: numTokens, before, after, rival } = departure;
  const hit = numCached === null ? "" : `${count(numCached)} of ${plural(numTokens, "token")} were cached. `;
  const parts = [html("p", "", html("b", "", hit), EXPLANATIONS[departure.reason](departure))];
  if (after !== null) parts.push(quotation("This", "ours", before, after));
  if (rival !== null) parts.push(quotation("Cached", "theirs", before, rival));
  byId("departure").replaceChildren(...parts);
}

function cells(visit) {
  const { num_cached: numCached, num_tokens: numTokens } = visit;
  const share = numCached / numTokens;
  return [
    html("span", "number", `#${visit.number}`),
    visit.quote === null ? html("span", "text hidden", "text not shown") : html("span", "text", oneLine(visit.quote)),
    html("span", "hit", bar(share), numCached === null ? "–" : percent(share)),
    html("span", "figure", `${count(numTokens)} tok`),
    html("span", "figure latency", visit.first_token_s !== null ? duration(visit.first_token_s) : visit.is_finished ? "ended" : "waiting"),
  ];
}

export function drawRequests({ visits, departure }, choose) {
  const list = byId("visits");
  const numbers = new Set(visits.map((visit) => visit.number));
  for (const [number, { row }] of rows) {
    if (!numbers.has(number)) {
      row.remove();
      rows.delete(number);
    }
  }
  for (const visit of visits) { // oldest first
    if (!rows.has(visit.number)) {
      const row = html("button", "visit");
      row.addEventListener("click", () => choose(visit.number));
      rows.set(visit.number, { row });
      list.prepend(row);
    }
    const entry = rows.get(visit.number);
    if (entry.shown !== (entry.shown = JSON.stringify(visit))) entry.row.replaceChildren(...cells(visit));
    entry.row.title = visit.rid ?? "";
    entry.row.setAttribute("aria-pressed", visit.number === departure?.number);
  }
  drawDeparture(departure);
}
