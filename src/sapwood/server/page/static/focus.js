// Whatever a pointer can reach, a finger and the keyboard can too, and no redrawing drops the focus.

import { byId } from "./dom.js";

const GAP = 8; // pixels, from a tip to its node and to the window's edges
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const tip = byId("tip");
let tipped = null; // the node that the tip is about

function placeTip() {
  if (!tipped) return;
  const { left, top, bottom } = tipped.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tip;
  const fitsBelow = bottom + height + 2 * GAP < innerHeight;
  tip.style.left = `${Math.max(GAP, Math.min(left, document.documentElement.clientWidth - width - GAP))}px`;
  tip.style.top = `${fitsBelow ? bottom + GAP : top - height - GAP}px`;
}

function hideTip() {
  tipped?.removeAttribute("aria-describedby");
  tipped = null;
  tip.hidden = true;
}

/** Shows what `content` returns while the node is pointed at, or has the focus. */
export function withTip(node, content) {
  const show = () => {
    hideTip();
    tipped = node;
    node.setAttribute("aria-describedby", tip.id);
    tip.replaceChildren(...content());
    tip.hidden = false;
    placeTip();
  };
  node.tabIndex = -1;
  for (const type of ["pointerenter", "focus"]) node.addEventListener(type, show);
  for (const type of ["pointerleave", "blur"]) node.addEventListener(type, () => tipped === node && hideTip());
  return node;
}

/** The box is one stop for Tab, and the arrow keys go through the nodes that `items` returns. */
export function withArrows(box, items = () => box.children) {
  box.tabIndex = 0;
  box.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const all = [...items()];
    const place = all.indexOf(document.activeElement) + STEPS[event.key];
    all[Math.max(0, Math.min(place, all.length - 1))]?.focus();
  });
  return box;
}

/** For a node that is about to go. If the keyboard is within it, `heir` gets the focus. */
export function release(node, heir) {
  if (node.contains(tipped)) hideTip();
  if (node.matches(":focus-visible, :has(:focus-visible)")) heir.focus();
}

addEventListener("scroll", placeTip, true);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
