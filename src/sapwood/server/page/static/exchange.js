// One message and its reply. Its `record` is plain data, from which it can be drawn again.

import { duration, html, image, plural } from "./dom.js";
import { withArrows } from "./focus.js";
import { drawMarkdown } from "./markdown.js";
import { scored, tokenNode } from "./tokens.js";

const ENDINGS = { length: "cut at the limit", abort: "aborted" };

export class Exchange {
  #thoughts = html("div", "prose reasoning");
  #prose = html("div", "prose");
  #tokens = Object.assign(withArrows(html("div", "tokens")), { role: "group", ariaLabel: "The reply's tokens" });
  #footer = html("p");
  #problem = html("p", "error");
  #decoder = new TextDecoder();
  #beganMs = performance.now();
  #waitMs = null;

  /** `text` and `images` are the message. While the reply is under way, `waitsFor` is set. */
  constructor(record) {
    this.record = { reasoning: "", content: "", scores: [], notes: [], problem: "", ...record };
    const asked = html("div", "turn user", ...record.images.map(image), record.text);
    const answered = html("div", "turn assistant", this.#thoughts, this.#prose, this.#tokens);
    this.node = html("article", "", asked, answered, this.#footer, this.#problem);
    this.draw();
  }

  /** Whether there is nothing of a reply to show. */
  get isBlank() {
    const { reasoning, content, scores } = this.record;
    return !(reasoning || content || scores.length);
  }

  /** As later requests repeat it. Without an answer it is left out: some templates refuse an empty turn. */
  get turns() {
    const { content } = this.record;
    return content ? [this.question, { role: "assistant", content }] : [];
  }

  get question() {
    const { text, images } = this.record;
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: [...parts, { type: "text", text }] };
  }

  /** The record without what is bulky. */
  get summary() {
    const { images, notes } = this.record;
    return { ...this.record, images: [], scores: [], notes: images.length ? [...notes, "images too large to keep"] : notes };
  }

  /** Takes one event of the reply's stream. */
  add({ choices, usage }) {
    const { record } = this;
    this.#waitMs ??= performance.now() - this.#beganMs;
    if (usage) record.notes.unshift(plural(usage.completion_tokens, "token"), `first after ${duration(this.#waitMs / 1000)}`);
    for (const { delta, logprobs, finish_reason: reason } of choices) {
      record.reasoning += delta.reasoning_content ?? "";
      record.content += delta.content ?? "";
      for (const entry of logprobs?.content ?? []) record.scores.push(scored(entry, this.#decoder));
      if (reason in ENDINGS) record.notes.push(ENDINGS[reason]);
    }
  }

  draw() {
    const { isJson, reasoning, content, scores, notes, problem, waitsFor } = this.record;
    drawMarkdown(this.#thoughts, reasoning);
    if (!isJson) drawMarkdown(this.#prose, content);
    else if (content) this.#prose.replaceChildren(html("pre", "", content));
    for (const score of scores.slice(this.#tokens.childElementCount)) this.#tokens.append(tokenNode(score));
    const ending = content ? notes : [...notes, "no answer, so the model will not see this turn"];
    this.node.ariaBusy = Boolean(waitsFor) && !this.isBlank; // or each token would be read aloud
    this.#footer.className = waitsFor ? "note pending" : "note ending";
    this.#footer.textContent = !waitsFor ? ending.join(" · ") : this.isBlank ? `Waiting for ${waitsFor}` : "Writing";
    this.#problem.textContent = problem;
  }
}
