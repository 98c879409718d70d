// Asks for the server's state each second, while the page is in sight.

import { clearCharts, drawCharts } from "./charts.js";
import { byId, setText } from "./dom.js";
import { release } from "./focus.js";
import { askForKey, startKeyForm } from "./key.js";
import { drawModels, named } from "./models.js";
import { startPlayground } from "./playground.js";
import { explained } from "./problems.js";
import { clearRequests, drawRequests } from "./requests.js";
import { hasKey, salt, stateOf } from "./server.js";
import { clearTree, drawTree } from "./tree.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 4000; // for an answer, before the page stops saying that it is live
const SILENCE = "The server is not answering: it may be very busy, or frozen.";
const PRIVACY = {
  all: "You are an administrator, and see everybody's prompts.",
  own: "You see the text of this tab's prompts. An administrator sees all under --show-prompts.",
};

let chosen = null; // a request's number, or null for the latest
let run = null; // that the charts, the list and the tree are of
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

/** A `trouble` says why the figures are not being renewed, and fades them. */
function showStatus(text, kind, trouble = "") {
  setText(byId("status"), text);
  byId("status").className = kind;
  setText(byId("trouble"), trouble);
}

function startAfresh() {
  chosen = null;
  clearCharts();
  clearRequests();
  clearTree();
}

function drawAbsent({ state, error }) {
  const text = state === "unloaded" ? "This model loads with its next request." : `This model is ${state}.`;
  setText(byId("absent"), error ? `This model has failed: ${error}` : text);
  showStatus(state[0].toUpperCase() + state.slice(1), error ? "bad" : "");
}

function draw(state) {
  const { model, cache } = state;
  byId("main").hidden = false;
  if (state.run !== run) startAfresh();
  run = state.run;
  setText(byId("model"), (model ? [model.name, model.dtype, model.device] : [state.shown]).join("  ·  "));
  drawModels(state);
  byId("absent").hidden = Boolean(model);
  if (!model) return drawAbsent(state.models.find((each) => each.name === state.shown));
  setText(byId("privacy"), state.quotes_all ? PRIVACY.all : PRIVACY.own);
  if (chosen !== state.departure?.number) chosen = null; // it is no longer recent
  if (chosen === null) release(byId("latest"), byId("visits"));
  byId("latest").hidden = chosen === null;
  showStatus(...(!state.load ? ["No worker", "bad"] : state.is_paused ? ["Paused", "bad"] : ["Live", "good"]));
  drawCharts(state);
  drawRequests(state, chosen !== null, choose);
  if (cache) drawTree(cache, state.departure);
}

async function look() {
  const impatience = setTimeout(showStatus, PATIENCE_MS, "No answer", "bad", SILENCE);
  let state;
  try {
    state = await stateOf({ salt, chosen, model: named }).finally(() => clearTimeout(impatience));
  } catch (error) {
    if (isStale) return; // a key may have been entered meanwhile
    if (error.status === 404 && named) return location.replace("./");
    if (error.status !== 401) return showStatus(error.status ? "Unavailable" : "No answer", "bad", explained(error));
    showStatus(hasKey() ? "Wrong key" : "Needs a key", "bad");
    byId("main").hidden = true;
    byId("models").hidden = true;
    askForKey();
    return new Promise((resolve) => (wake = resolve)); // until there is another key to try
  }
  if (!isStale) draw(state);
}

startKeyForm(() => {
  run = null; // another key sees other requests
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
