// The open image's boxes and suggestions as the user sees them, with the unsaved edits applied.

import { getClass } from "./classes.js";
import { applyEdits } from "./edits.js";
import { computeArea, containsPoint } from "./geometry.js";
import { discardedEdits, getImageEntries, outbox } from "./outbox.js";
import { state } from "./state.js";
import { isContradicted, passesThreshold } from "./suggestions.js";
import { toImagePoint } from "./viewport.js";

// Every edit that this page has queued, by image id. The server's view does not list rejected boxes.
const editLog = new Map();
let cache = { inputs: [], labels: null };

export const isSuggestion = (box) => typeof box.score === "number";

export function logEdit(imageId, edit) {
  if (!editLog.has(imageId)) editLog.set(imageId, []);
  editLog.get(imageId).push(edit);
}

function getRejectedBoxes(edits) {
  const boxesById = new Map();
  for (const edit of edits.filter((other) => !discardedEdits.has(other))) {
    for (const box of edit.reject ?? []) boxesById.set(box.id, box);
    for (const box of edit.restore ?? []) boxesById.delete(box.id);
  }
  return [...boxesById.values()];
}

function computeLabels(image) {
  const unsavedEdits = getImageEntries(image.id).map((entry) => entry.edit);
  const { boxes, confirmed, reviewed } = applyEdits(image, unsavedEdits);
  const rejectedBoxes = getRejectedBoxes([...unsavedEdits, ...(editLog.get(image.id) ?? [])]);
  const visibleBoxes = boxes.filter((box) => getClass(box.category));
  const isSettled = confirmed && (!image.confirmed || reviewed);
  const suggestions = (isSettled ? [] : image.suggestions)
    .filter((box) => passesThreshold(box, state.confidence) && getClass(box.category))
    .filter((box) => !isContradicted(box, visibleBoxes, rejectedBoxes));
  return { boxes: visibleBoxes, suggestions, confirmed, reviewed };
}

/** Return `{ boxes, suggestions, confirmed, reviewed }`. */
export function getLabels() {
  if (!state.image) return { boxes: [], suggestions: [] };
  const inputs = [state.image, state.confidence, state.status, outbox.entries];
  if (inputs.some((input, index) => input !== cache.inputs[index])) {
    cache = { inputs, labels: computeLabels(state.image) };
  }
  return cache.labels;
}

export function getVisibleBoxes() {
  const { boxes, suggestions } = getLabels();
  return state.areBoxesHidden ? [] : [...boxes, ...suggestions];
}

/** Return the smallest box under the pointer, since a larger one can be reached elsewhere. */
export function getHoveredBox() {
  if (!state.pointer) return undefined;
  const point = toImagePoint(state.pointer);
  const boxes = getVisibleBoxes().filter((box) => containsPoint(box.xyxy, point));
  return boxes.sort((a, b) => computeArea(a.xyxy) - computeArea(b.xyxy))[0];
}

export const getSelectedBox = () => getVisibleBoxes().find((box) => box.id === state.selectedId);

/** Return the box that a key acts on. */
export const getTargetBox = () => getSelectedBox() ?? getHoveredBox();
