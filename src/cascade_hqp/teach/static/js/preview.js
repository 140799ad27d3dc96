// Shows what the current model finds in an image that the user drops, pastes or chooses.

import { postJson } from "./api.js";
import { getClass } from "./classes.js";
import { createElement, createSpinner, formatCount, formatPercent, getElement } from "./dom.js";
import { createBoxElement } from "./overlay.js";
import { state } from "./state.js";

const MAX_FILE_BYTES = 64 * 2 ** 20; // As in server.py.

const dialog = getElement("preview");
const fileInput = getElement("preview-file");
let latestRequestId = 0;

export function choosePreviewFile() {
  fileInput.click();
}

/** Return a canvas, because the page's content security policy allows no `blob:` or `data:` image. */
async function decodeJpeg(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const bitmap = await createImageBitmap(new Blob([bytes]));
  const canvas = createElement("canvas", { width: bitmap.width, height: bitmap.height });
  canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
  return canvas;
}

function createTaggedBox(box, size) {
  const text = `${getClass(box.category).name} ${formatPercent(box.score)}`;
  return createBoxElement(box, size, [], createElement("div", { className: "tag suggested" }, text));
}

function describeBoxes(boxes) {
  const groups = Map.groupBy(boxes, (box) => getClass(box.category).name);
  const counts = [...groups].map(([name, members]) => `${members.length} ${name}`).join(", ");
  const summary = `${formatCount(boxes.length, "object")} from ${formatPercent(state.confidence)} confidence up`;
  return `${summary}${counts && `: ${counts}`}. The image is not added to the project.`;
}

/** Return the `{ content, text }` to show for `file`. */
async function fetchPreview(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error("This file is larger than 64 MB. Choose a smaller image.");
  const { size, jpeg, boxes } = await postJson("preview", file);
  const canvas = await decodeJpeg(jpeg);
  const visibleBoxes = boxes.filter((box) => box.score >= state.confidence && getClass(box.category));
  const content = createElement(
    "div",
    { className: "thumbnail", style: { "--ratio": size[0] / size[1] } },
    canvas,
    visibleBoxes.map((box) => createTaggedBox(box, size)),
  );
  return { content, text: describeBoxes(visibleBoxes) };
}

function renderPreview({ content = "", text = "", error = "" }) {
  getElement("preview-image").replaceChildren(content);
  getElement("preview-image").hidden = !content;
  getElement("preview-text").textContent = text;
  getElement("preview-error").textContent = error;
}

async function showPreview(file) {
  latestRequestId += 1;
  const requestId = latestRequestId;
  getElement("preview-title").textContent = file.name;
  renderPreview({ content: createSpinner(), text: "Detecting" });
  if (!dialog.open) dialog.showModal();
  const preview = await fetchPreview(file).catch((error) => ({ error: error.message }));
  if (requestId === latestRequestId) renderPreview(preview);
}

function handleTransfer(event) {
  const [file] = (event.dataTransfer ?? event.clipboardData).files;
  if (!file) return;
  event.preventDefault();
  showPreview(file);
}

fileInput.addEventListener("change", () => {
  const [file] = fileInput.files;
  if (file) showPreview(file);
  fileInput.value = ""; // Choosing the same file again must fire `change`.
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", handleTransfer);
addEventListener("paste", handleTransfer);
