// The API words its errors for programmers. These are for somebody who has only the page.

import { Refusal } from "./server.js";
import { fieldFor } from "./settings.js";

const NO_CONNECTION = "There is no connection to the server. Check that it is running.";
const BY_STATUS = {
  401: "The server does not accept this key.",
  404: "The server no longer has this model. Reload the page.",
  413: "The conversation is too large for this server. Use smaller images, or start a new chat.",
  429: "The server has too many requests. Try again in a moment.",
  500: "The server failed. Its log has the cause.",
  502: NO_CONNECTION, // these two come from a proxy
  504: NO_CONNECTION,
};
const TOO_LONG = "The conversation is too long for this model. Shorten the message, or start a new chat.";

/** A problem such as "must be above 0" goes straight on from its subject. */
function sentence(subject, problem) {
  const joint = /^(must|cannot|is|has|needs) /.test(problem) ? " " : ": ";
  return [subject, problem].filter(Boolean).join(joint).replace(/\.?$/, ".");
}

export function explained(error) {
  if (!(error instanceof Refusal)) throw error; // a fault of the page's own
  const { status, code, param, message } = error;
  const problem = message.replace(`${param}: `, "");
  const field = fieldFor(param);
  if (code === "context_length_exceeded") return TOO_LONG;
  if (field) return sentence(field.labels[0].firstChild.data.trim(), problem);
  if (status === null) return NO_CONNECTION;
  if (status in BY_STATUS) return BY_STATUS[status];
  if (status === 503) return sentence("The server cannot answer now", problem);
  if (param?.startsWith("messages")) return sentence("The conversation", problem.replace(/^entry \d+/, "has an image that"));
  return param === "model" ? sentence("The model", problem) : sentence("The server refused", message);
}
