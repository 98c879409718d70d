// Elements are built from nodes, never from markup, so text stays text. The page's security policy
// forbids the other way.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function html(tag, className = "", ...children) {
  return filled(document.createElement(tag), className ? { class: className } : {}, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
export const oneLine = (text) => text.replaceAll("\n", "↵");

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

export function bar(share) {
  const node = html("span", "bar");
  node.style.setProperty("--share", share);
  return node;
}

export const image = (url) => Object.assign(html("img"), { src: url, alt: "An attached image" });

/** Setting the same text again would undo a selection, and have a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
