// The message that is being written: its text and its images.

import { byId, html, image } from "./dom.js";
import { release } from "./focus.js";

const box = byId("message");
let images = []; // data URLs

function attach(urls) {
  images = urls;
  const buttons = urls.map((url, place) => {
    const button = Object.assign(html("button", "quiet", image(url)), { type: "button", title: "Remove" });
    button.addEventListener("click", () => attach(images.toSpliced(place, 1)));
    return button;
  });
  release(byId("attached"), box);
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

export const draft = () => ({ text: box.value, images });

export function clearDraft() {
  box.value = "";
  attach([]);
}

/** Ahead of whatever has been written since, so that neither is lost. */
export function putBack(message) {
  box.value = [message.text, box.value].filter(Boolean).join("\n\n");
  attach([...message.images, ...images]);
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", (event) => readFiles(event.target));
