// The user's actions on the open image. Each one is queued and recorded for undo synchronously.

import { getDraftEntries, getPendingClicks, skipCandidate } from "./drafts.js";
import { createId, invertEdit } from "./edits.js";
import { computeDistance, computeSize, containsPoint } from "./geometry.js";
import { getUndoStep, recordStep } from "./history.js";
import {
  getHoveredBox,
  getLabels,
  getSelectedBox,
  getTargetBox,
  getVisibleBoxes,
  isSuggestion,
  logEdit,
} from "./labels.js";
import { openImage, openNextImage } from "./navigation.js";
import { showToast } from "./notifications.js";
import { discardedEdits, enqueueEdit, flushOutbox, getImageEntries, removeEntry } from "./outbox.js";
import { addRenderer, canEdit, state, updateState } from "./state.js";
import { getSamRegion, revealBox, toImagePoint, toStagePoint, view } from "./viewport.js";

const PENDING_CLICK_RADIUS = 14; // In stage pixels.
export const MIN_BOX_STAGE_PIXELS = 3;

let pendingConfirmation = null; // `{ imageId, step }`, from Enter until the confirmation is saved.

function submitEdit(edit) {
  logEdit(state.image.id, edit);
  enqueueEdit(state.image, edit);
}

/** Cancel `edit` if it is still a draft, and otherwise queue its inverse. */
function revertEdit(edit) {
  const draftEntry = getDraftEntries().find((entry) => entry.edit === edit);
  if (draftEntry) {
    removeEntry(draftEntry);
    flushOutbox();
  } else if (!discardedEdits.has(edit)) {
    submitEdit(invertEdit(edit));
  }
}

/** Return a history action that shows the current image again, and then calls `action`. */
function bindToImage(action) {
  const imageId = state.image.id;
  return async () => {
    if (state.image?.id !== imageId || !canEdit()) await openImage(imageId);
    if (state.image?.id !== imageId) throw new Error("Another image was opened meanwhile.");
    action();
    updateState({ selectedId: null, previewBox: null, areBoxesHidden: false });
  };
}

function performEdit(edit) {
  submitEdit(edit);
  recordStep({ edit, undo: bindToImage(() => revertEdit(edit)), redo: bindToImage(() => submitEdit(edit)) });
  updateState({ samCandidates: null, areBoxesHidden: false, isConfirmLocked: false });
}

/** Return a user's box with the coordinates and class of a box or suggestion, and a new id. */
function copyBox({ xyxy, category }) {
  return { id: createId(), xyxy, category };
}

const describeAddition = (box, origin) => ({ id: box.id, before: null, after: box, origin });

/** Add a box of the current class. Without any class, it is a draft until the user names one. */
function addBox(xyxy) {
  const box = copyBox({ xyxy, category: state.currentClassId });
  performEdit(box.category === null ? { draft: box } : { boxes: [describeAddition(box)] });
  updateState({ selectedId: null });
}

/** Add SAM's box for the object under the pointer. With `isForced`, even if that object has a box. */
export function addBoxAtPointer({ isForced = false } = {}) {
  const point = toImagePoint(state.pointer);
  const imageSize = state.image.size;
  if (!containsPoint([0, 0, ...imageSize], point)) return;
  const category = state.currentClassId;
  const region = getSamRegion();
  performEdit({ draft: { id: createId(), category, point, region, imageSize, isForced, candidateIndex: 0 } });
  updateState({ selectedId: null });
}

/** Select the box under the pointer, clear the selection, or else ask SAM for a box. */
export function clickAtPointer() {
  const box = getHoveredBox();
  if (box || getSelectedBox()) updateState({ selectedId: box?.id ?? null });
  else addBoxAtPointer();
}

/** Apply `changes` (`xyxy` or `category`) to `box`. A suggestion becomes a user's box. */
function changeBox(box, changes) {
  if (!isSuggestion(box)) {
    performEdit({ boxes: [{ id: box.id, before: box, after: { ...box, ...changes } }] });
    return;
  }
  const accepted = { ...copyBox(box), ...changes };
  const reject = changes.xyxy ? [copyBox(box)] : [];
  performEdit({ boxes: [describeAddition(accepted, changes.xyxy ? undefined : "suggestion")], reject });
  if (state.selectedId === box.id) updateState({ selectedId: accepted.id });
}

/** Turn `state.previewBox` into an edit: a new box, or new coordinates for the selected one. */
export function commitPreview() {
  const { previewBox } = state;
  if (!previewBox) return;
  updateState({ previewBox: null });
  const { id, xyxy } = previewBox;
  const box = getSelectedBox();
  if (id && (box?.id !== id || String(box.xyxy) === String(xyxy))) return;
  const minSize = Math.min(MIN_BOX_STAGE_PIXELS / view.scale, ...(id ? computeSize(box.xyxy) : []));
  if (computeSize(xyxy).some((length) => length < minSize - 1e-6))
    showToast("That box is too small. Zoom in to draw it.");
  else if (id) changeBox(box, { xyxy });
  else addBox(xyxy);
}

export function acceptTarget() {
  changeBox(getTargetBox(), {});
  updateState({ selectedId: null });
}

function getHoveredClick() {
  if (!state.pointer || getSelectedBox()) return undefined;
  return getPendingClicks(state.image.id).findLast(
    ({ edit }) => computeDistance(toStagePoint(edit.draft.point), state.pointer) < PENDING_CLICK_RADIUS,
  );
}

/** Delete or reject the target box, or cancel the pending click under the pointer. */
export function removeTarget() {
  const click = getHoveredClick();
  const box = getTargetBox();
  if (click) {
    const { edit } = click;
    revertEdit(edit);
    recordStep({
      edit,
      undo: bindToImage(() => submitEdit(edit)),
      redo: bindToImage(() => revertEdit(edit)),
    });
  } else if (box) {
    const boxes = isSuggestion(box) ? [] : [{ id: box.id, before: box, after: null }];
    performEdit({ boxes, reject: [copyBox(box)] });
    updateState({ selectedId: null });
  } else {
    showToast("There is no box to delete. Point at one, or select one with ↑ and ↓.");
  }
}

function getCandidateBox() {
  const { samCandidates } = state;
  if (!(samCandidates?.boxes.length > 1)) return undefined;
  return getLabels().boxes.find((box) => box.id === samCandidates.boxId);
}

export const hasOtherCandidates = () => getPendingClicks(state.image.id).length > 0 || !!getCandidateBox();

/** Give the last click SAM's next box: the coat instead of the person, for example. */
export function useNextCandidate() {
  const lastClick = getPendingClicks(state.image.id).at(-1);
  if (lastClick) {
    skipCandidate(lastClick);
    return;
  }
  const { samCandidates } = state;
  const index = (samCandidates.index + 1) % samCandidates.boxes.length;
  changeBox(getCandidateBox(), { xyxy: samCandidates.boxes[index] });
  updateState({ samCandidates: { ...samCandidates, index } });
}

/** Relabel the selected box, or else set the class of new boxes. */
export function applyClass(classId) {
  const box = canEdit() && getSelectedBox();
  if (box) changeBox(box, { category: classId });
  else updateState({ currentClassId: classId });
}

/** Select the next (`offset` 1) or previous (-1) box in reading order. */
export function selectAdjacentBox(offset) {
  const boxes = getVisibleBoxes().sort((a, b) => a.xyxy[1] - b.xyxy[1] || a.xyxy[0] - b.xyxy[0]);
  if (!boxes.length) return;
  const index = boxes.findIndex((box) => box.id === state.selectedId);
  const nextIndex = index < 0 && offset < 0 ? -1 : index + offset;
  const box = boxes.at(nextIndex % boxes.length);
  updateState({ selectedId: box.id });
  revealBox(box.xyxy);
}

export const isConfirming = () => pendingConfirmation !== null;

/** Accept the visible suggestions and mark the image complete. The next image opens once that is saved. */
export function confirmImage() {
  const { suggestions, confirmed, reviewed } = getLabels();
  const boxes = suggestions.map((suggestion) => describeAddition(copyBox(suggestion), "suggestion"));
  if (!confirmed) {
    const flags = { confirmed: { before: false, after: true }, reviewed: { before: reviewed, after: false } };
    performEdit({ boxes, flags });
  } else if (!reviewed) {
    performEdit({ boxes, flags: { reviewed: { before: false, after: true } } });
  }
  pendingConfirmation = { imageId: state.image.id, step: getUndoStep() };
  updateState({ selectedId: null });
}

export function unconfirmImage() {
  performEdit({ flags: { confirmed: { before: true, after: false } } });
}

/** Any further action on the image, or a failed edit, keeps the image open. */
function advanceAfterConfirmation() {
  if (!pendingConfirmation) return;
  const { imageId, step } = pendingConfirmation;
  const isInterrupted =
    !canEdit() || state.image.id !== imageId || getUndoStep() !== step || state.previewBox;
  if (!isInterrupted && getImageEntries(imageId).length) return;
  pendingConfirmation = null;
  updateState();
  if (!isInterrupted) openNextImage();
}

addRenderer(advanceAfterConfirmation);
