// The server's models, each a link to this page about it.

import { byId, html } from "./dom.js";

/** The model that the address names, or null for the server's choice. */
export const named = new URLSearchParams(location.search).get("model");

const KINDS = { loaded: "good", failed: "bad", unloaded: "" };
let drawn = "";
let partner = null;

/** The name of the one that the playground talks to. */
export const partnerName = () => partner?.name;

function link({ name, task, state, memory_bytes: bytes, num_waiting: numWaiting, error }, isShown) {
  const facts = [task, state, bytes && `${(bytes / 2 ** 30).toFixed(1)} GiB`, numWaiting && `${numWaiting} waiting`];
  const node = html("a", `card ${KINDS[state] ?? "followed"}`, html("b", "", name), html("small", "", facts.filter(Boolean).join(" · ")));
  Object.assign(node, { href: `?${new URLSearchParams({ model: name })}`, title: error ?? name });
  if (isShown) node.ariaCurrent = "page";
  return node;
}

export function drawModels({ models, shown }) {
  const writers = models.filter((each) => each.task === "generate");
  partner = writers.find((each) => each.name === shown) ?? writers[0];
  byId("attach").disabled = !partner?.reads_images;
  byId("attach").title = partner?.reads_images ? "" : "This model reads no images";
  byId("partner").textContent = partner && partner.name !== shown ? partner.name : "";

  const now = JSON.stringify([models, shown]);
  byId("models").hidden = models.length === 1;
  if (now === drawn) return; // or a link would lose the focus
  drawn = now;
  byId("models").replaceChildren(...models.map((each) => link(each, each.name === shown)));
}
