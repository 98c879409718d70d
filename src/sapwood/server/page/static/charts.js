// The server sends totals. A chart shows how they changed between two looks.

import { byId, count, duration, html, percent, svg } from "./dom.js";

const SPAN_S = 120;
const MIN_SPAN_S = 20; // a chart fills its width from the start, and then zooms out
const MIN_GAP_S = 0.5; // looks that are closer make noise
const HEIGHT = 40;
const TIERS = ["host", "disk", "remote"];

const ratio = (part, whole) => (whole > 0 ? part / whole : null);

// `value` and `second` take the totals' changes, and the state. Null keeps the value before.
const CHARTS = [
  {
    id: "throughput",
    title: "Throughput",
    value: (change) => change.generated_tokens / change.time_s,
    show: count,
    note: () => "tokens/s",
  },
  {
    id: "latency",
    title: "First token",
    value: (change) => ratio(change.first_token_s, change.started),
    second: (change) => ratio(change.decoding_s, change.generated_tokens - change.started),
    show: duration,
    note: (second) => (second === null ? "" : `then ${duration(second)} each`),
  },
  {
    id: "queue",
    title: "Queue",
    value: (_, { load }) => load && load.num_waiting,
    second: (_, { load }) => load && load.num_running,
    show: count,
    note: (second) => `waiting, ${count(second)} running`,
  },
  {
    id: "kv",
    title: "KV in use",
    value: (_, { load }) => load && load.used_tokens / poolOf(load),
    second: (_, { load }) => load && (load.used_tokens + load.cached_tokens) / poolOf(load),
    top: 1,
    show: percent,
    note: (second) => `${percent(second)} with cache`,
  },
  {
    id: "hits",
    title: "Cache hits",
    value: (change) => ratio(change.cached_tokens, change.prompt_tokens),
    top: 1,
    show: percent,
    note: (_, { totals }) => `${percent(ratio(totals.cached_tokens, totals.prompt_tokens))} since the start`,
  },
];

const poolOf = (load) => load.used_tokens + load.cached_tokens + load.free_tokens;

const cards = CHARTS.map((chart) => {
  const parts = {
    figure: html("strong", "", "–"),
    note: html("span"),
    peak: html("small"),
    plot: svg("svg", { viewBox: `0 0 100 ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true }),
  };
  const heading = html("div", "heading", html("h2", "", chart.title), parts.peak);
  const card = html("div", "card chart", heading, html("p", "", parts.figure, " ", parts.note), parts.plot);
  card.id = `chart-${chart.id}`;
  byId("charts").append(card);
  return { chart, ...parts, points: [] };
});

let before = null;

export function clearCharts() {
  before = null;
  for (const card of cards) card.points = [];
}

export function drawCharts(state) {
  drawTiers(state);
  const now = state.totals;
  if (before && now.time_s - before.time_s < MIN_GAP_S) return;
  const change = Object.fromEntries(Object.keys(now).map((key) => [key, now[key] - (before ?? now)[key]]));
  before = now;
  for (const card of cards) {
    const [value, second] = [card.chart.value, card.chart.second].map((of) => {
      const result = of?.(change, state);
      return Number.isFinite(result) ? result : null;
    });
    card.points = card.points.filter((point) => point.time > now.time_s - SPAN_S);
    card.points.push({ time: now.time_s, value, second });
    draw(card, state);
  }
}

/** The pool has the hits that no lower tier had. */
function drawTiers({ load, totals }) {
  const lower = TIERS.map((tier) => [tier, load?.[`${tier}_hit_tokens`]]).filter(([, tokens]) => tokens);
  const pool = Math.max(0, lower.reduce((rest, [, tokens]) => rest - tokens, totals.cached_tokens));
  const shares = [["device", pool], ...lower].map(([tier, tokens]) => `${count(tokens)} from ${tier}`);
  byId("tiers").hidden = !lower.length;
  byId("tiers").textContent = `Cached tokens since the start: ${shares.join(", ")}.`;
}

function draw({ chart, figure, note, peak, plot, points }, state) {
  const known = (key) => points.filter((point) => point[key] !== null);
  const latest = (key) => known(key).at(-1)?.[key] ?? null;
  const highest = Math.max(0, ...points.flatMap((point) => [point.value, point.second]));
  figure.textContent = latest("value") === null ? "–" : chart.show(latest("value"));
  note.textContent = chart.note(latest("second"), state);
  peak.textContent = highest && !chart.top ? `peak ${chart.show(highest)}` : "";

  const end = points.at(-1).time;
  const span = Math.max(MIN_SPAN_S, end - points[0].time);
  const x = (point) => (100 * (1 - (end - point.time) / span)).toFixed(2);
  const y = (value) => (HEIGHT * (1 - value / (chart.top ?? (highest || 1)))).toFixed(2);
  plot.replaceChildren();
  for (const key of ["second", "value"]) {
    const shown = known(key);
    if (!shown.length) continue;
    const line = shown.map((point) => `${x(point)},${y(point[key])}`).join(" L") + " H100";
    const area = `M${x(shown[0])},${HEIGHT} L${line} V${HEIGHT}Z`;
    plot.append(svg("path", { class: `area ${key}`, d: area }), svg("path", { class: `line ${key}`, d: `M${line}` }));
  }
}
