// New boxes that wait for SAM's response or for the name of the first class.
//
// A draft takes its position in the outbox and in the undo history when the user acts, with the class and the
// visible region of that moment: `{ id, category, xyxy }` for a drawn box, `{ id, category, point, region,
// candidateIndex, isForced }` for a click. It becomes an ordinary edit once it has `xyxy` and `category`.

import { isPermanentError, postJson } from "./api.js";
import { askForFirstClass, isPickerOpen } from "./class-picker.js";
import { clipToImage } from "./geometry.js";
import { discardEntry, flushOutbox, outbox, storeEntry } from "./outbox.js";
import { addRenderer, state, updateState } from "./state.js";

const HTTP_SERVER_ERROR = 500;
const RETRY_INTERVAL_MS = 1000;

let isSamBusy = false;

/** Return the outbox entries that hold a draft, of `imageId` or of all images. */
export function getDraftEntries(imageId) {
  return outbox.entries.filter((entry) => entry.edit.draft && (!imageId || entry.imageId === imageId));
}

export const getPendingClicks = (imageId) => getDraftEntries(imageId).filter(({ edit }) => !edit.draft.xyxy);
const getUnnamedDrafts = () => getDraftEntries().filter(({ edit }) => edit.draft.category === null);

function updateDraft(entry, changes) {
  const { edit } = entry;
  if (!edit.draft || !outbox.entries.includes(entry)) return;
  const { id, xyxy, category, point, isForced } = Object.assign(edit.draft, changes);
  if (xyxy && category !== null) {
    const origin = point && !isForced ? "click" : undefined;
    edit.boxes = [{ id, before: null, after: { id, xyxy, category }, origin }];
    delete edit.draft;
  }
  storeEntry(entry);
  flushOutbox();
}

/** Make a pending click take SAM's next box instead, once the response arrives. */
export function skipCandidate(entry) {
  updateDraft(entry, { candidateIndex: entry.edit.draft.candidateIndex + 1 });
}

async function resolveClick(entry) {
  const { draft } = entry.edit;
  const [x, y] = draft.point;
  const response = await postJson(`images/${entry.imageId}/click`, { x, y, window: draft.region });
  if (!response.length) {
    discardEntry(entry, "SAM found no object at the click. Drag a box instead.");
    return;
  }
  const boxes = response.map((xyxy) => clipToImage(xyxy, draft.imageSize));
  const index = draft.candidateIndex % boxes.length;
  updateDraft(entry, { xyxy: boxes[index] });
  updateState({ samCandidates: { boxId: draft.id, boxes, index } });
}

/** Send one click at a time: concurrent ones would use up the browser's connections to the server. */
async function resolveNextClick() {
  const [entry] = getPendingClicks();
  const isLoading = !state.status.loaded && !state.status.problems.length;
  if (!entry || isSamBusy || isLoading || state.connectionError) return;
  isSamBusy = true;
  try {
    await resolveClick(entry);
  } catch (error) {
    if (isPermanentError(error) || error.status >= HTTP_SERVER_ERROR) discardEntry(entry, error.message);
    else await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
  }
  isSamBusy = false;
  updateState();
}

let isNaming = false;

async function nameDrafts() {
  const [firstEntry] = getUnnamedDrafts();
  if (!firstEntry || isNaming || isPickerOpen() || state.isOpening) return;
  isNaming = true;
  const classId = await askForFirstClass(firstEntry.edit);
  if (classId !== null) updateState({ currentClassId: classId });
  for (const entry of getUnnamedDrafts()) {
    if (classId === null) discardEntry(entry, "A box needs a class name.");
    else updateDraft(entry, { category: classId });
  }
  isNaming = false;
}

addRenderer(resolveNextClick);
addRenderer(nameDrafts);
