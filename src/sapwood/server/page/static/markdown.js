// Markdown as elements. The library only parses: its HTML is never used. Nothing that is built here
// can run or fetch, since it has a tag from a short list, and no attribute that holds an address.

import { html } from "./dom.js";
import MarkdownIt from "./markdown-it.esm.min.mjs";

const TAGS = new Set("p blockquote ul ol li table thead tbody tr th td em strong s code br hr".split(" "));

// A line such as `[1]: address` would be taken as a link's definition, and vanish.
const parser = new MarkdownIt({ html: false }).disable("reference");
// An address is only ever shown, so it stays as it was written.
parser.validateLink = () => true;
parser.normalizeLink = parser.normalizeLinkText = (address) => address;

// LaTeX is shown as it was written. Markdown would take its backslashes, stars and underscores.
const FORMULA = new RegExp(
  [
    /\\\((?:(?!\\\()[^`])*?\\\)/,
    /\\\[(?:(?!\\\[)[^`])*?\\\]/,
    /\$\$[^$`]+\$\$/,
    /\$(?!\s)[^$`]+(?<!\s)\$(?!\w)/, // but not two prices or variables
    /\\[()[\]]/, // half of one that is still arriving, or that spans several blocks
  ]
    .map((form) => form.source)
    .join("|"),
  "y",
);
parser.inline.ruler.before("escape", "formula", (state, isSilent) => {
  FORMULA.lastIndex = state.pos;
  const [formula] = FORMULA.exec(state.src) ?? [];
  if (!formula || state.pos + formula.length > state.posMax) return false;
  if (!isSilent) state.pending += formula;
  state.pos += formula.length;
  return true;
});

const settled = new WeakMap(); // by box: the start of its text that no more text can change

const addressOf = (token, name) => html("span", "address", ` (${token.attrGet(name)})`);

function element(token) {
  if (token.type === "heading_open") return html("h3", token.tag); // below the page's own
  const node = html(TAGS.has(token.tag) && !token.hidden ? token.tag : "span");
  if (token.attrGet("start") !== null) node.start = Number(token.attrGet("start"));
  if (token.attrGet("style")) node.style.textAlign = token.attrGet("style").replace("text-align:", "");
  return node;
}

/** Takes what lies within `token` from the iterator `rest`. */
function nodesOf(token, rest) {
  if (token.type === "text") return [token.content];
  if (token.type === "inline") return within(token.children.values());
  if (token.type === "image") return [html("span", "address", "Image: "), token.content, addressOf(token, "src")];
  if (token.type === "fence" || token.type === "code_block") return [html("pre", "", token.content)];
  const node = element(token);
  for (const child of token.nesting ? within(rest) : [token.content]) node.append(child);
  return token.type === "link_open" && node.textContent !== token.attrGet("href") ? [node, addressOf(token, "href")] : [node];
}

/** Up to the token that closes the present element. */
function within(tokens) {
  const runs = [];
  for (const token of tokens) {
    if (token.nesting < 0) break;
    runs.push(nodesOf(token, tokens));
  }
  return runs.flat();
}

/** Only the end of a growing text is parsed again, and a block that is unchanged keeps its selection. */
export function drawMarkdown(box, text) {
  const earlier = settled.get(box);
  const { source, numBlocks } = earlier && text.startsWith(earlier.source) ? earlier : { source: "", numBlocks: 0 };
  const rest = text.slice(source.length);
  const tokens = parser.parse(rest, {});
  const old = [...box.children].slice(numBlocks);
  const blocks = within(tokens.values());
  blocks.forEach((block, place) => {
    if (!old[place]) box.append(block);
    else if (!old[place].isEqualNode(block)) old[place].replaceWith(block);
  });
  for (const block of old.slice(blocks.length)) block.remove();

  // The last block may yet join the one before it, as "2" does a list once it is "2.".
  const firstOpen = tokens.filter((token) => token.level === 0 && token.nesting >= 0).at(-2);
  const lines = rest.split(/(?<=\n|\r(?!\n))/, firstOpen?.map[0] ?? 0);
  settled.set(box, { source: source + lines.join(""), numBlocks: numBlocks + Math.max(0, blocks.length - 2) });
}
