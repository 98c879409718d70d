// A conversation, through /v1/chat/completions.

import { byId } from "./dom.js";
import { clearDraft, draft, putBack } from "./draft.js";
import { Exchange } from "./exchange.js";
import { release } from "./focus.js";
import { partner } from "./models.js";
import { explained } from "./problems.js";
import { chatEvents, salt } from "./server.js";
import { fieldFor, settingsFor, unfoldSettings } from "./settings.js";
import { keep, kept } from "./tab.js";

const NEAR_END = 60; // pixels. A reader who has scrolled further up is left there.

const chat = byId("chat");
const composer = byId("composer");
const fields = [byId("odds"), ...byId("settings").querySelectorAll("input, textarea")];
let exchanges = [];
let running = null; // aborts the reply
let frame = 0;

function append(record) {
  const exchange = new Exchange(record);
  exchanges.push(exchange);
  chat.append(exchange.node);
  chat.scrollTop = chat.scrollHeight;
  return exchange;
}

function redraw(exchange) {
  const follows = chat.scrollHeight - chat.scrollTop - chat.clientHeight < NEAR_END;
  frame = 0;
  exchange.draw();
  if (follows) chat.scrollTop = chat.scrollHeight;
}

function remove(exchange) {
  release(exchange.node, chat);
  exchange.node.remove();
  exchanges = exchanges.filter((each) => each !== exchange);
}

function tell(text, className = "note") {
  Object.assign(byId("outcome"), { textContent: text, className });
}

/** Without a problem, it was stopped. If it got no reply, it goes back to be mended and sent again. */
function interrupt(exchange, problem = "") {
  exchange.record.problem = problem;
  exchange.record.notes.push(problem ? "broken off" : "stopped");
  if (!exchange.isBlank) return;
  remove(exchange);
  putBack(exchange.record);
  tell(problem || "Stopped before the first token.", problem ? "error" : "note");
}

function finish(exchange) {
  exchange.record.waitsFor = null;
  redraw(exchange);
}

/** Send and Stop are two buttons, so that pressing either twice does not press the other. */
function setRunning(controller) {
  running = controller;
  if (!running) release(byId("stop"), byId("message"));
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = Boolean(running); // `disabled` would drop the focus
}

async function stream(exchange, signal, onChange) {
  const request = {
    ...settingsFor([...exchanges.flatMap((each) => each.turns), exchange.question]),
    model: partner?.name,
    stream: true,
    stream_options: { include_usage: true },
    cache_salt: salt,
  };
  exchange.record.isJson = "json_schema" in request;
  for await (const event of chatEvents(request, signal)) {
    if (exchange.isBlank) onChange();
    exchange.add(event);
    frame ||= requestAnimationFrame(() => redraw(exchange));
  }
}

async function send(onChange) {
  const message = draft();
  if (running || !(message.text.trim() || message.images.length)) return;
  clearDraft();
  tell("");
  setRunning(new AbortController());
  const waitsFor = partner && partner.state !== "loaded" ? "the model to load" : "the first token";
  const exchange = append({ ...message, waitsFor });
  try {
    await stream(exchange, running.signal, onChange);
  } catch (error) {
    if (!exchanges.includes(exchange)) return; // a new chat has begun
    interrupt(exchange, running.signal.aborted ? "" : explained(error));
    if (fieldFor(error.param)) unfoldSettings();
    fieldFor(error.param)?.focus();
  } finally {
    finish(exchange);
    setRunning(null);
    if (document.hidden) save();
    onChange();
  }
}

const stateName = (field) => (field.type === "checkbox" ? "checked" : "value");

/** Where the tab has no room for all, it keeps the words. */
function save() {
  keep("fields", Object.fromEntries(fields.map((field) => [field.id || field.name, field[stateName(field)]])));
  if (!keep("chat", exchanges.map((each) => each.record))) keep("chat", exchanges.map((each) => each.summary));
  if (!keep("draft", draft())) keep("draft", { ...draft(), images: [] });
}

function restore() {
  const states = kept("fields") ?? {};
  for (const field of fields) field[stateName(field)] = states[field.id || field.name] ?? field[stateName(field)];
  putBack(kept("draft") ?? draft());
  for (const exchange of (kept("chat") ?? []).map(append).filter((each) => each.record.waitsFor)) {
    interrupt(exchange);
    finish(exchange);
  }
  // It has no height until the page is first drawn.
  const observer = new ResizeObserver(() => {
    chat.scrollTop = chat.scrollHeight;
    if (chat.clientHeight) observer.disconnect();
  });
  observer.observe(chat);
}

/** `onChange` is called when a reply begins, and when it ends. */
export function startPlayground(onChange) {
  restore();
  // A phone may discard a hidden tab without another event.
  document.addEventListener("visibilitychange", save);
  addEventListener("pagehide", save);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    send(onChange);
  });
  // A field that the browser refuses cannot say so while it is folded away.
  composer.addEventListener("invalid", unfoldSettings, true);
  composer.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    exchanges.forEach(remove);
    tell("");
  });
}
