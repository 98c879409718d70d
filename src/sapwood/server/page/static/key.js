// The form for a key. A key replaces the tab's own only once the server has known it.

import { byId } from "./dom.js";
import { release } from "./focus.js";
import { explained } from "./problems.js";
import { Refusal, hasKey, stateOf, useKey } from "./server.js";

const form = byId("key-form");

export function askForKey() {
  form.hidden = false;
  byId("show-key").ariaExpanded = true;
  byId("forget-key").hidden = !hasKey();
  byId("key").focus();
}

function close() {
  release(form, byId("show-key"));
  form.hidden = true;
  form.reset();
  byId("show-key").ariaExpanded = false;
  byId("key-problem").textContent = "";
}

/** A server that needs no key answers whatever it is offered, so it is asked whether it knows it. */
async function problemWith(key) {
  if (!key) return "Type or paste a key first.";
  try {
    return (await stateOf({}, key)).knows_key ? "" : explained(new Refusal({}, 401));
  } catch (error) {
    return explained(error);
  }
}

export function startKeyForm(onChange) {
  const change = (key) => {
    useKey(key);
    close();
    onChange();
  };
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const key = byId("key").value.trim();
    const problem = await problemWith(key);
    if (problem) byId("key-problem").textContent = problem;
    else change(key);
  });
  form.addEventListener("keydown", (event) => event.key === "Escape" && close());
  byId("forget-key").addEventListener("click", () => change(""));
  byId("show-key").addEventListener("click", () => (form.hidden ? askForKey() : close()));
}
