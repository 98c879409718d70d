// Asks for the server's state each second, while the page is in sight.

import { drawCharts } from "./charts.js";
import { byId } from "./dom.js";
import { drawModels, named } from "./models.js";
import { startPlayground } from "./playground.js";
import { drawRequests } from "./requests.js";
import { apiKey, post, salt, useKey } from "./server.js";
import { drawTree } from "./tree.js";

const INTERVAL_MS = 1000;
const PRIVACY = {
  all: "You are an administrator, and see everybody's prompts.",
  own: "You see the text of this tab's prompts. An administrator sees all under --show-prompts.",
};

let chosen = null; // a request's number, or null for the latest
let isStale = false;
let wake = () => {};

function lookAgain() {
  isStale = true;
  wake();
}

function choose(number) {
  chosen = number;
  lookAgain();
}

function showStatus(text, kind) {
  Object.assign(byId("status"), { textContent: text, className: kind });
}

function drawAbsent({ state, error }) {
  const text = state === "unloaded" ? "This model loads with its next request." : `This model is ${state}.`;
  byId("absent").textContent = error ? `This model has failed: ${error}` : text;
  showStatus(state[0].toUpperCase() + state.slice(1), error ? "bad" : "");
}

function draw(state) {
  const { model, cache } = state;
  byId("main").hidden = false;
  byId("model").textContent = (model ? [model.name, model.dtype, model.device] : [state.shown]).join("  ·  ");
  drawModels(state);
  byId("absent").hidden = Boolean(model);
  if (!model) return drawAbsent(state.models.find((each) => each.name === state.shown));
  byId("privacy").textContent = state.quotes_all ? PRIVACY.all : PRIVACY.own;
  if (chosen !== state.departure?.number) chosen = null; // it is no longer recent
  byId("latest").hidden = chosen === null;
  showStatus(...(!state.load ? ["No worker", "bad"] : state.is_paused ? ["Paused", "bad"] : ["Live", "good"]));
  drawCharts(state);
  drawRequests(state, chosen !== null, choose);
  if (cache) drawTree(cache, state.departure);
}

async function look() {
  let state;
  try {
    state = await (await post("page/state", { salt, chosen, model: named })).json();
  } catch (error) {
    if (isStale) return; // a key may have been entered meanwhile
    if (error.status === 404 && named) return location.replace("./");
    if (error.status !== 401) return showStatus("No answer", "bad");
    showStatus(apiKey() ? "Wrong key" : "Needs a key", "bad");
    byId("main").hidden = true;
    byId("models").hidden = true;
    byId("key-form").hidden = false;
    return new Promise((resolve) => (wake = resolve)); // until there is another key to try
  }
  if (!isStale) draw(state);
}

byId("show-key").addEventListener("click", () => {
  byId("key-form").hidden = !byId("key-form").hidden;
  byId("key").focus();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  lookAgain();
});
byId("latest").addEventListener("click", () => choose(null));
document.addEventListener("visibilitychange", lookAgain);
startPlayground(() => choose(null));

for (;;) {
  isStale = false;
  if (!document.hidden) await look();
  if (isStale) continue;
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, INTERVAL_MS);
  });
}
