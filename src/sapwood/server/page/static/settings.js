// The playground's settings. A field that has a name is sent under it, unless it is empty.

import { byId } from "./dom.js";
import { Refusal } from "./server.js";

const NUM_ALTERNATIVES = 5;

const named = [...byId("settings").querySelectorAll("[name]")];

/** The one that the API calls `param`, if any. */
export const fieldFor = (param) => named.find((field) => field.name === param);

/** A schema goes as text, which keeps the order of its keys. */
function valueOf({ name, type, value }) {
  if (type === "number") return Number(value);
  try {
    JSON.parse(value);
  } catch (error) {
    throw new Refusal({ param: name, message: `is not valid JSON: ${error.message}` });
  }
  return value;
}

/** The part of a request that they decide. */
export function settingsFor(messages) {
  const system = byId("system").value;
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    ...(byId("scores").checked && { logprobs: true, top_logprobs: NUM_ALTERNATIVES }),
    ...Object.fromEntries(named.filter((field) => field.value.trim()).map((field) => [field.name, valueOf(field)])),
  };
}

export function unfoldSettings() {
  byId("settings").open = true;
}
