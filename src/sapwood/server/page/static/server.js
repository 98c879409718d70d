// Talks to the server. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function newSalt() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return `page-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** This tab's cache salt. Knowing it is what makes a prompt the viewer's own. */
export const salt = sessionStorage.getItem("salt") ?? newSalt();
sessionStorage.setItem("salt", salt);

export const apiKey = () => sessionStorage.getItem("key") ?? "";
export const useKey = (key) => sessionStorage.setItem("key", key);

export async function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  // A header's characters are bytes.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey()));
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Refusal(error?.message ?? error ?? `HTTP ${response.status}`, response.status);
}

/** The JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal("the connection closed before the reply ended");
    const blocks = (rest + value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}
