// A reply's tokens, coloured by their odds.

import { bar, html, oneLine } from "./dom.js";
import { withTip } from "./focus.js";

/** What is kept of the API's entry. A character that is split over tokens goes to the last of them. */
export function scored({ token, bytes, logprob, forced, top_logprobs: top }, decoder) {
  const text = decoder.decode(new Uint8Array(bytes), { stream: true });
  const likeliest = top.map((each) => [each.token, each.logprob]);
  return { token, text, logprob, likeliest, isForced: forced, isWritten: bytes.length > 0 };
}

function chance(logprob) {
  const percentage = 100 * Math.exp(logprob);
  return percentage < 0.1 ? "<0.1%" : `${percentage.toFixed(1)}%`;
}

function odds({ token, logprob, likeliest, isForced }) {
  const listed = likeliest.some(([each]) => each === token) ? likeliest : [...likeliest, [token, logprob]];
  const rows = listed.map(([each, itsLogprob]) => {
    const name = html("code", "", oneLine(each).replaceAll(" ", "·"));
    return html("div", each === token ? "odds taken" : "odds", name, bar(Math.exp(itsLogprob)), chance(itsLogprob));
  });
  return [html("b", "", isForced ? "Forced by the schema" : `logprob ${logprob.toFixed(2)}`), ...rows];
}

export function tokenNode(score) {
  const node = html("span", score.isForced ? "token forced" : "token", score.text);
  node.classList.toggle("unwritten", !score.isWritten);
  node.style.setProperty("--doubt", 1 - Math.exp(score.logprob));
  return withTip(node, () => odds(score));
}
