// Talks to the server. Paths are relative, so the page also works under a proxy's prefix.

import { keep, kept } from "./tab.js";

/** An error in the API's shape. One without a `status` got no answer, or only a part of it. */
export class Refusal extends Error {
  constructor({ message, param, code } = {}, status = null) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

function newSalt() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return `page-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** This tab's cache salt. Knowing it is what makes a prompt the viewer's own. */
export const salt = kept("salt") ?? newSalt();
keep("salt", salt);

let key = kept("key") ?? "";

export const hasKey = () => Boolean(key);

export function useKey(another) {
  key = another;
  keep("key", key);
}

/** Each browser has its own error for a failed connection. */
function unanswered() {
  throw new Refusal();
}

async function post(path, body, signal, offered = key) {
  const headers = { "content-type": "application/json" };
  // A header's characters are bytes.
  if (offered) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(offered))}`;
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal }).catch(unanswered);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(error?.message ? error : {}, response.status);
}

const TIMEOUT_MS = 30_000;

/** `offered` is a key to use in place of the tab's own. */
export async function stateOf(body, offered) {
  const response = await post("page/state", body, AbortSignal.timeout(TIMEOUT_MS), offered);
  return response.json().catch(unanswered);
}

/** The JSON of each server-sent event of a chat's reply. */
export async function* chatEvents(request, signal) {
  const response = await post("v1/chat/completions", request, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(unanswered);
    if (done) unanswered();
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error, event.error.code);
      yield event;
    }
  }
}
