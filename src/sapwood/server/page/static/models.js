// The server's models, each a link to this page about it.

import { byId, html, setText } from "./dom.js";

/** The model that the address names, or null for the server's choice. */
export const named = new URLSearchParams(location.search).get("model");

const KINDS = { loaded: "good", failed: "bad", unloaded: "" };
const links = new Map(); // by name. They are kept, so that one with the focus does not lose it.

/** The one that the playground talks to. */
export let partner = null;

function drawLink({ name, task, state, memory_bytes: bytes, num_waiting: numWaiting, error }, isShown) {
  const facts = [task, state, bytes && `${(bytes / 2 ** 30).toFixed(1)} GiB`, numWaiting && `${numWaiting} waiting`];
  if (!links.has(name)) links.set(name, byId("models").appendChild(html("a", "", html("b", "", name), html("small"))));
  setText(links.get(name).lastChild, facts.filter(Boolean).join(" · "));
  Object.assign(links.get(name), {
    className: `card ${KINDS[state] ?? "followed"}`,
    href: `?${new URLSearchParams({ model: name })}`,
    title: error ?? name,
    ariaCurrent: isShown ? "page" : null,
  });
}

export function drawModels({ models, shown }) {
  const writers = models.filter((each) => each.task === "generate");
  partner = writers.find((each) => each.name === shown) ?? writers[0];
  byId("attach").disabled = !partner?.reads_images;
  byId("attach").title = partner?.reads_images ? "" : "This model reads no images";
  byId("partner").textContent = partner && partner.name !== shown ? partner.name : "";

  byId("models").hidden = models.length === 1;
  for (const model of models) drawLink(model, model.name === shown);
  for (const [name, link] of links) link.hidden = !models.some((each) => each.name === name);
}
