// Draws the radix tree from left to right. A branch is as thick as the number of prompts that
// share it. Its length grows with the root of its tokens, so that short ones stay visible.

import { byId, count, html, oneLine, plural, svg } from "./dom.js";
import { release, withArrows, withTip } from "./focus.js";

const MARGIN = 14;
const BEND = 20; // the width of the curve from a fork to a branch
const MIN_LENGTH = 8;
const MIN_ROW = 6;
const LABEL_ROW = 22; // the height that a branch and its label need
const LINE = 12; // the height of a label alone, as it stands after the tip of a leaf
const TIP_GAP = 8;
const TIP_SHARE = 0.25; // of the width, kept for such labels
const MAX_ROW = 52;
const CHARACTER = 6.7; // the width of one in a label

const box = withArrows(byId("tree"), () => groups);
const canvas = svg("svg");
const marker = svg("circle", { class: "marker", r: 5 });
const limbs = svg("g");
const empty = html("p", "empty", "Nothing is cached yet.");
canvas.append(limbs, marker);
box.append(empty, canvas);

const drawn = new Map(); // by the branch's id
let groups = []; // their elements, from the root outwards
let shownNumber = null;
let shownReplica = null;

/** Links the branches, and adds a leaf for those that the server left out of each fork. */
function grow(cache) {
  const root = { id: "root", children: [], num_left_out: cache.num_left_out };
  const branches = cache.branches.map((branch) => ({ ...branch, children: [] }));
  for (const branch of branches) (branches[branch.parent] ?? root).children.push(branch);
  for (const { id, children, num_left_out: more } of [root, ...branches]) {
    if (more) children.push({ id: `${id}+`, children: [], more, num_tokens: 16, resume_points: [] });
  }
  return root;
}

const weight = (branch) => 3 + Math.sqrt(branch.num_tokens);
const walk = (branch) => branch.children.flatMap((child) => [child, ...walk(child)]);

function measure(branch) {
  branch.children.forEach(measure);
  const deepest = (key) => Math.max(0, ...branch.children.map((child) => child[key]));
  branch.numLeaves = branch.children.reduce((sum, child) => sum + child.numLeaves, 0) || 1;
  branch.numShared = branch.more ?? (branch.children.reduce((sum, child) => sum + child.numShared, 0) || 1);
  branch.depth = 1 + deepest("depth");
  branch.reach = (branch.num_tokens ? weight(branch) : 0) + deepest("reach");
}

/** `scale` is in pixels for each unit of weight. */
function place(branch, x, top, row, scale) {
  branch.x = x;
  branch.end = branch.num_tokens ? x + Math.max(MIN_LENGTH, scale * weight(branch)) : x;
  branch.height = branch.numLeaves * row;
  branch.y = top + branch.height / 2;
  for (const child of branch.children) {
    child.from = branch;
    place(child, branch.end + BEND, top, row, scale);
    top += child.numLeaves * row;
  }
}

const isLabelledAtTip = (height) => LINE <= height && height < LABEL_ROW;

function label(branch, pixels) {
  if (branch.more) return `${count(branch.more)} more`;
  const room = Math.floor(pixels / CHARACTER);
  if (branch.quote === null) {
    const fitting = [plural(branch.num_tokens, "token"), count(branch.num_tokens)];
    return fitting.find((text) => text.length <= room) ?? "";
  }
  // East Asian characters and emoji take two places.
  let width = 0;
  const characters = [...oneLine(branch.quote)];
  const fitting = characters.filter((each) => (width += each.codePointAt(0) > 0x2e7f ? 2 : 1) < room);
  if (fitting.length === characters.length) return fitting.join("");
  return fitting.length > 1 ? `${fitting.join("")}…` : "";
}

function describe(branch) {
  if (branch.more) return [`This fork has ${count(branch.more)} more, which are not drawn.`];
  const facts = [`${plural(branch.num_tokens, "token")} from ${count(branch.start)}`];
  if (branch.numShared > 1) facts.push(`shared by ${count(branch.numShared)}`);
  if (branch.num_running) facts.push(`${count(branch.num_running)} running`);
  if (branch.resume_points.length) facts.push(`resumes at ${branch.resume_points.map(count).join(", ")}`);
  return [html("b", "", facts.join(" · ")), ...(branch.quote === null ? [] : [html("code", "", branch.quote)])];
}

function newLimb() {
  const limb = {
    wood: svg("path", { class: "wood", pathLength: 1 }),
    trail: svg("path", { class: "trail" }),
    unresumed: svg("path", { class: "unresumed" }),
    points: svg("path", { class: "points" }),
    text: svg("text"),
  };
  limb.group = withTip(svg("g", {}, limb.wood, limb.trail, limb.unresumed, limb.points, limb.text), () => describe(limb.branch));
  limbs.append(limb.group);
  return limb;
}

const along = (branch, numTokens) => branch.x + ((branch.end - branch.x) * numTokens) / branch.num_tokens;

function drawLabel(text, branch, thickness, right) {
  const isAtTip = !branch.children.length && isLabelledAtTip(branch.height);
  const [x, y] = isAtTip ? [branch.end + TIP_GAP, branch.y + 4] : [branch.x, branch.y - thickness / 2 - 6];
  text.style.transform = `translate(${x}px, ${y}px)`;
  text.textContent = isAtTip || branch.height >= LABEL_ROW ? label(branch, (isAtTip ? right : branch.end) - x) : "";
}

/** Its resume points, and the part of it that the chosen request matched but computed again. */
function drawResuming(limb, branch, thickness, departure) {
  const at = (position) => along(branch, position - branch.start);
  const ticks = branch.resume_points.map((each) => `M${at(each)},${branch.y - thickness / 2 - 2} v${thickness + 4}`);
  limb.points.setAttribute("d", ticks.join(" "));
  const first = Math.max(branch.start, departure?.num_cached);
  const last = Math.min(branch.start + branch.num_followed, departure?.num_matched);
  limb.unresumed.setAttribute("d", first < last ? `M${at(first)},${branch.y} H${at(last)}` : "");
}

function drawLimb(limb, branch, right, departure) {
  const { x, y, from } = branch;
  const thickness = branch.more ? 2 : Math.min(13, 0.35 * branch.height, 3 + 2.2 * Math.log2(branch.numShared));
  const middle = x - BEND / 2;
  const bend = `M${from.end},${from.y} C${middle},${from.y} ${middle},${y} ${x},${y}`;
  const kind = branch.more ? "more" : branch.num_running ? "running" : "cached";
  limb.branch = branch;
  limb.group.setAttribute("class", `limb ${kind}${branch.numShared > 1 && !branch.more ? " shared" : ""}`);
  limb.group.style.setProperty("--thickness", `${thickness}px`);
  limb.wood.setAttribute("d", `${bend} H${branch.end}`);
  limb.trail.setAttribute("d", branch.num_followed ? `${bend} H${along(branch, branch.num_followed)}` : "");
  drawResuming(limb, branch, thickness, departure);
  drawLabel(limb.text, branch, thickness, right);
  // Over its siblings' curves, unless moving it would drop the focus.
  if (branch.num_followed && limb.group !== document.activeElement) limbs.append(limb.group);
}

function drawMarker(branches, departure) {
  const position = departure?.num_cached;
  const holds = (each) => each.num_followed && each.start < position && position <= each.start + each.num_followed;
  const branch = position ? branches.find(holds) : branches.find((each) => each.num_followed)?.from;
  marker.style.display = branch && position != null ? "" : "none";
  if (!branch) return;
  marker.setAttribute("cx", position ? along(branch, position - branch.start) : branch.end);
  marker.setAttribute("cy", branch.y);
  const tip = branches.findLast((each) => each.num_followed);
  if (departure.number !== shownNumber && !box.matches(":hover")) box.scrollTop = tip.y - box.clientHeight / 2;
  shownNumber = departure.number;
}

/** A branch also goes when it is left out of a wide fork, or becomes the end of the one above. */
function wasEvicted(gone, present) {
  let above = gone.from;
  while (!present.has(above.id)) above = above.from;
  const now = present.get(above.id);
  return !gone.more && !now.num_left_out && now.start + now.num_tokens !== gone.start + gone.num_tokens;
}

export function clearTree() {
  release(limbs, box);
  limbs.replaceChildren();
  drawn.clear();
  marker.style.display = "none";
  shownNumber = null;
}

export function drawTree(cache, departure) {
  const root = grow(cache);
  const branches = walk(root);
  measure(root);
  const room = box.clientHeight - 2 * MARGIN;
  const row = Math.max(MIN_ROW, Math.min(MAX_ROW, room / root.numLeaves));
  const height = Math.max(room, row * root.numLeaves);
  const width = (box.clientWidth - 2 * MARGIN) * (isLabelledAtTip(row) ? 1 - TIP_SHARE : 1);
  const scale = (width - root.depth * (BEND + MIN_LENGTH / 2)) / (root.reach || 1);
  place(root, MARGIN, MARGIN + 4 + (height - row * root.numLeaves) / 2, row, scale);
  canvas.setAttribute("width", Math.max(0, ...branches.map((branch) => branch.end)) + MARGIN);
  canvas.setAttribute("height", Math.floor(height + 2 * MARGIN));
  empty.hidden = branches.length > 0;
  const resumes = branches.some((branch) => branch.resume_points.length) || departure?.num_cached < departure?.num_matched;
  for (const id of ["legend-points", "legend-unresumed"]) byId(id).hidden = !resumes;
  byId("replica").textContent = cache.num_replicas > 1 ? `replica ${cache.replica + 1} of ${cache.num_replicas}` : "";

  const present = new Map([root, ...branches].map((branch) => [branch.id, branch]));
  for (const [id, { group, branch }] of drawn) {
    if (present.has(id)) continue;
    drawn.delete(id);
    release(group, box);
    if (cache.replica === shownReplica && wasEvicted(branch, present)) {
      group.setAttribute("class", "limb evicted");
      group.addEventListener("animationend", () => group.remove());
    } else {
      group.remove();
    }
  }
  shownReplica = cache.replica;
  for (const branch of branches) {
    if (!drawn.has(branch.id)) drawn.set(branch.id, newLimb());
    drawLimb(drawn.get(branch.id), branch, box.clientWidth - MARGIN, departure);
  }
  groups = branches.map((branch) => drawn.get(branch.id).group);
  drawMarker(branches, departure);
}
