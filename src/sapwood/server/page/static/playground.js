// A conversation, through /v1/chat/completions.

import { bar, byId, duration, html, oneLine, plural, withTip } from "./dom.js";
import { partnerName } from "./models.js";
import { Refusal, events, post, salt } from "./server.js";

const NUM_ALTERNATIVES = 5;
const NEAR_END = 60; // pixels. A reader who has scrolled further up is left there.

const chat = byId("chat");
const invitation = chat.firstElementChild;
let history = [];
let images = []; // data URLs, for the next message
let running = null; // aborts the reply

function image(url) {
  return Object.assign(html("img"), { src: url, alt: "An attached image" });
}

function attach(urls) {
  images = urls;
  const buttons = urls.map((url, place) => {
    const button = Object.assign(html("button", "quiet", image(url)), { type: "button", title: "Remove" });
    button.addEventListener("click", () => attach(images.toSpliced(place, 1)));
    return button;
  });
  byId("attached").replaceChildren(...buttons);
}

function readFiles(input) {
  for (const file of input.files) {
    const reader = new FileReader();
    reader.addEventListener("load", () => attach([...images, reader.result]));
    reader.readAsDataURL(file);
  }
  input.value = "";
}

function requestFor(question) {
  const system = byId("system").value;
  const request = {
    model: partnerName(),
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, question],
    stream: true,
    stream_options: { include_usage: true },
    cache_salt: salt,
    ...(byId("colours").checked && { logprobs: true, top_logprobs: NUM_ALTERNATIVES }),
  };
  for (const { name, value } of byId("settings").querySelectorAll("input[name]")) {
    if (value) request[name] = Number(value);
  }
  const schema = byId("schema").value.trim();
  if (!schema) return request;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Refusal(`The schema is not JSON: ${error.message}`);
  }
  return { ...request, json_schema: schema }; // as text, which keeps the order of its keys
}

function chance(logprob) {
  const percentage = 100 * Math.exp(logprob);
  return percentage < 0.1 ? "<0.1%" : `${percentage.toFixed(1)}%`;
}

function alternatives(entry) {
  const isTaken = (each) => each.token === entry.token;
  const listed = entry.top_logprobs.some(isTaken) ? entry.top_logprobs : [...entry.top_logprobs, entry];
  const rows = listed.map((each) => {
    const name = html("code", "", oneLine(each.token).replaceAll(" ", "·"));
    return html("div", isTaken(each) ? "odds taken" : "odds", name, bar(Math.exp(each.logprob)), chance(each.logprob));
  });
  return [html("b", "", entry.forced ? "Forced by the schema" : `logprob ${entry.logprob.toFixed(2)}`), ...rows];
}

/** A character that is split over tokens goes to the last of them. */
function token(entry, decoder) {
  const text = decoder.decode(new Uint8Array(entry.bytes), { stream: true });
  const node = html("span", entry.forced ? "token forced" : "token", text);
  node.classList.toggle("unwritten", !entry.bytes.length);
  node.style.setProperty("--doubt", 1 - Math.exp(entry.logprob));
  return withTip(node, () => alternatives(entry));
}

function write(parent, ...nodes) {
  const follows = chat.scrollHeight - chat.scrollTop - chat.clientHeight < NEAR_END;
  parent.append(...nodes);
  if (follows) chat.scrollTop = chat.scrollHeight;
}

/** Writes the reply into `bubble`, and its text into `answer`. Returns a line about it. */
async function stream(request, bubble, answer, onChange) {
  const decoder = new TextDecoder();
  const began = performance.now();
  const facts = [];
  let first = null;
  for await (const { choices, usage } of events(await post("v1/chat/completions", request, running.signal))) {
    if (first === null) onChange();
    first ??= performance.now();
    if (usage) facts.unshift(plural(usage.completion_tokens, "token"), `first after ${duration((first - began) / 1000)}`);
    for (const { delta, logprobs, finish_reason: reason } of choices) {
      answer.content += delta.content ?? "";
      if (request.logprobs) write(bubble, ...(logprobs?.content ?? []).map((entry) => token(entry, decoder)));
      else write(bubble, ...(delta.reasoning_content ? [html("em", "", delta.reasoning_content)] : []), delta.content ?? "");
      if (reason === "length" || reason === "abort") facts.push(reason === "abort" ? "aborted" : "cut at the limit");
    }
  }
  return facts.join(" · ");
}

async function send(onChange) {
  const text = byId("message").value;
  const attached = images;
  if (!text.trim() && !attached.length) return;
  const parts = attached.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...parts, { type: "text", text }] };
  const answer = { role: "assistant", content: "" };
  const asked = html("div", "turn user", ...attached.map(image), text);
  const bubble = html("div", "turn assistant");
  const turns = history; // "New chat" may replace it meanwhile
  invitation.remove();
  chat.append(asked, bubble);
  chat.scrollTop = chat.scrollHeight;
  byId("message").value = "";
  attach([]);
  running = new AbortController();
  byId("send").textContent = "Stop";
  let footer;
  try {
    footer = html("p", "note", await stream(requestFor(question), bubble, answer, onChange));
  } catch (error) {
    footer = error.name === "AbortError" ? html("p", "note", "stopped") : html("p", "error", error.message);
  }
  if (turns === history) {
    write(chat, footer);
    if (answer.content || footer.className === "note") {
      history.push(question, answer);
    } else if (!byId("message").value) { // so that it can be mended and sent again
      byId("message").value = text;
      attach(attached);
    }
  }
  running = null;
  byId("send").textContent = "Send";
  onChange();
}

/** `onChange` is called when a reply begins, and when it ends. */
export function startPlayground(onChange) {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else send(onChange);
  });
  // A field that the browser refuses cannot say so while it is folded away.
  byId("composer").addEventListener("invalid", () => (byId("settings").open = true), true);
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) byId("composer").requestSubmit();
  });
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", (event) => readFiles(event.target));
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    history = [];
    chat.replaceChildren(invitation);
  });
}
