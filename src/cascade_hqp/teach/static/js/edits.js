// Edits as plain data, and pure functions that apply, invert and validate them.
//
// An edit records the values before and after a change to one image, so it can be inverted for undo and
// checked against what another tab has saved. Every field is optional:
//
//   boxes:   [{ id, before, after, origin }]. null means no box. `origin` is "click" or "suggestion"
//            for a model's box, which is omitted if the object already has one.
//   flags:   { confirmed: { before, after }, reviewed: { before, after } }
//   reject:  Boxes that must not be suggested again.
//   restore: Rejected boxes that may be suggested again.
//   draft:   A new box that still lacks its coordinates or its class. See drafts.js.

import { computeIou } from "./geometry.js";

// The thresholds of `Label.repeats` in data/formats/project.py.
const SAME_CLASS_IOU = 0.45;
const OTHER_CLASS_IOU = 0.7;
const REPEATED_CLICK_IOU = 0.9;
const COORDINATE_TOLERANCE = 0.011; // The server rounds to two decimals.

export const createId = () => crypto.randomUUID().slice(-12);
export const isConfirmation = (edit) => Object.values(edit.flags ?? {}).some((flag) => flag.after);

/** Whether two labels are on the same object. */
export function isDuplicate(first, second) {
  const threshold = first.category === second.category ? SAME_CLASS_IOU : OTHER_CLASS_IOU;
  return computeIou(first.xyxy, second.xyxy) > threshold;
}

export function invertEdit({ boxes = [], flags = {}, reject, restore }) {
  const swapValues = ({ before, after }) => ({ before: after, after: before });
  return {
    boxes: boxes.map((change) => ({ id: change.id, ...swapValues(change) })),
    flags: Object.fromEntries(Object.entries(flags).map(([name, flag]) => [name, swapValues(flag)])),
    reject: restore,
    restore: reject,
  };
}

/** Return `{ boxes, confirmed, reviewed }` of `image` after `edits`. */
export function applyEdits(image, edits) {
  const boxesById = new Map(image.boxes.map((box) => [box.id, box]));
  const flags = { confirmed: image.confirmed, reviewed: image.reviewed };
  for (const edit of edits) {
    for (const { id, after } of edit.boxes ?? []) {
      if (after) boxesById.set(id, after);
      else boxesById.delete(id);
    }
    for (const [name, { after }] of Object.entries(edit.flags ?? {})) flags[name] = after;
  }
  return { boxes: [...boxesById.values()], ...flags };
}

/** Return the changes of `edit.boxes`, except a model's boxes on objects that have another box in `image`. */
export function omitDuplicates(edit, image) {
  const changes = edit.boxes ?? [];
  const changedIds = new Set(changes.map((change) => change.id));
  const otherBoxes = image.boxes.filter((box) => !changedIds.has(box.id));
  return changes.filter(({ origin, after }) => {
    if (origin === "suggestion") return !otherBoxes.some((box) => isDuplicate(box, after));
    if (origin === "click")
      return !otherBoxes.some((box) => computeIou(box.xyxy, after.xyxy) > REPEATED_CLICK_IOU);
    return true;
  });
}

/** Whether `image` already holds every `after` value of `edit`, as it does when a response was lost. */
export function isApplied(edit, image) {
  const hasBoxes = (edit.boxes ?? []).every(({ id, after }) => hasBox(image, id, after));
  const hasFlags = Object.entries(edit.flags ?? {}).every(([name, { after }]) => image[name] === after);
  return hasBoxes && hasFlags;
}

/** Whether `edit` would overwrite a box that holds neither its `before` nor its `after` value. */
export function hasConflict(edit, image) {
  return (edit.boxes ?? []).some(({ id, before, after }) => {
    if (before === undefined) return false; // See `upgradeEdit`.
    return !hasBox(image, id, before) && !hasBox(image, id, after);
  });
}

function hasBox(image, id, expected) {
  const actual = image.boxes.find((box) => box.id === id);
  if (!actual || !expected) return !actual && !expected;
  const isClose = (coordinate, index) => Math.abs(coordinate - expected.xyxy[index]) < COORDINATE_TOLERANCE;
  return actual.category === expected.category && actual.xyxy.every(isClose);
}

/** Return the body of `POST edits`. */
export function serializeEdit({ boxes = [], flags = {}, reject = [], restore = [] }, baseRevision) {
  return {
    base_revision: baseRevision,
    put: boxes.filter((change) => change.after).map((change) => change.after),
    remove: boxes.filter((change) => !change.after).map((change) => change.id),
    reject,
    restore: restore.map((box) => box.id),
    confirmed: flags.confirmed?.after,
    reviewed: flags.reviewed?.after,
  };
}

/** Convert an unsaved edit that version 0.6 left in the browser's storage. It has no `before` values. */
export function upgradeEdit({ put = [], remove = [], reject, restore = [], ...flags }) {
  return {
    boxes: [...put.map((box) => ({ id: box.id, after: box })), ...remove.map((id) => ({ id, after: null }))],
    flags: Object.fromEntries(Object.entries(flags).map(([name, after]) => [name, { after }])),
    reject,
    restore: restore.map((id) => ({ id })),
  };
}
