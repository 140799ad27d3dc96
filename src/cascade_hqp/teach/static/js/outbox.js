// The queue of edits that are not yet on the server's disk. Each image's edits are sent in the user's order.
// The queue is mirrored in `localStorage`, so it survives a reload, a full disk and a killed server.
//
// An entry is `{ key, isStored, imageId, imageName, revision, edit }`. `revision` is the image's revision when the
// user acted, advanced by this queue's own edits. Any other revision on the server means another tab's edit.

import { fetchImage, isPermanentError, postJson } from "./api.js";
import {
  hasConflict,
  isApplied,
  isConfirmation,
  omitDuplicates,
  serializeEdit,
  upgradeEdit,
} from "./edits.js";
import { showError, showToast } from "./notifications.js";
import { updateState } from "./state.js";
import { listKeys, readItem, removeItem, writeItem } from "./storage.js";

const RETRY_INTERVAL_MS = 1000;
const HTTP_CONFLICT = 409;

/** `entries` is replaced on every change, so its identity is a cache key. `error` is a retryable failure. */
export const outbox = { entries: [], error: null };

/** The edits that were dropped without being applied. Undo and redo skip them. */
export const discardedEdits = new WeakSet();

let keyPrefix;
let onImageSaved;
let retryTimer;
let lastTimestamp = 0;
let flushQueue = Promise.resolve();

/** Load the entries that earlier pages of the project left. `onSaved` receives the image after each edit. */
export function openOutbox(projectId, onSaved) {
  keyPrefix = `teach ${projectId} `;
  onImageSaved = onSaved;
  setEntries(listKeys(keyPrefix).flatMap(readEntry));
  addEventListener("beforeunload", (event) => {
    if (outbox.error || outbox.entries.some((entry) => !entry.isStored)) event.preventDefault();
  });
}

function readEntry(key) {
  const stored = readItem(key);
  if (!stored) return [];
  lastTimestamp = Math.max(lastTimestamp, parseInt(key.slice(keyPrefix.length)));
  if (!stored.photo) return [{ ...stored, key, isStored: true }];
  return [
    { key, isStored: true, imageId: stored.photo, imageName: "an image", edit: upgradeEdit(stored.edit) },
  ];
}

export function enqueueEdit(image, edit) {
  lastTimestamp = Math.max(lastTimestamp + 1, Date.now()); // Keys sort in order even if the clock goes back.
  const key = `${keyPrefix}${lastTimestamp} ${crypto.randomUUID()}`;
  const entry = { key, imageId: image.id, imageName: image.name, revision: image.revision, edit };
  setEntries([...outbox.entries, entry]);
  storeEntry(entry);
  flushOutbox();
}

/** Persist `entry` after a change to it. */
export function storeEntry(entry) {
  if (!isClaimedElsewhere(entry)) {
    const { imageId, imageName, revision, edit } = entry;
    entry.isStored = writeItem(entry.key, { imageId, imageName, revision, edit }) || entry.isStored;
  }
  setEntries([...outbox.entries]);
}

export const getImageEntries = (imageId) => outbox.entries.filter((entry) => entry.imageId === imageId);

/** A page that loads takes over the stored entries of all tabs, and deletes each one that it has sent. */
const isClaimedElsewhere = (entry) => entry.isStored && readItem(entry.key) === null;

function setEntries(entries) {
  outbox.entries = entries;
  updateState();
}

export function removeEntry(entry) {
  removeItem(entry.key);
  setEntries(outbox.entries.filter((other) => other !== entry));
}

/** Drop `entry` and tell the user. A later confirmation of the image assumed that edit, so it is dropped too. */
export function discardEntry(entry, reason) {
  const entries = getImageEntries(entry.imageId);
  if (!entries.includes(entry)) return;
  const confirmations = entries.slice(entries.indexOf(entry) + 1).filter(({ edit }) => isConfirmation(edit));
  for (const discarded of [entry, ...confirmations]) {
    discardedEdits.add(discarded.edit);
    removeEntry(discarded);
  }
  const consequence = confirmations.length ? " The image was not confirmed." : "";
  showError(`An edit of ${entry.imageName} was not saved. ${reason}${consequence}`);
  flushOutbox();
}

export function discardAllEntries() {
  for (const entry of outbox.entries) {
    discardedEdits.add(entry.edit);
    removeEntry(entry);
  }
  return flushOutbox();
}

/** Resolve once every entry that is not behind a draft has been tried. The lock excludes other tabs. */
export function flushOutbox() {
  flushQueue = flushQueue.then(() => navigator.locks.request(keyPrefix, sendEntries));
  return flushQueue;
}

async function sendEntries() {
  const blockedImageIds = new Set();
  let retryableError = null;
  for (const entry of outbox.entries) {
    if (!outbox.entries.includes(entry)) continue;
    if (entry.edit.draft && !isClaimedElsewhere(entry)) blockedImageIds.add(entry.imageId);
    if (blockedImageIds.has(entry.imageId)) continue;
    try {
      await sendEntry(entry);
    } catch (error) {
      if (isPermanentError(error)) {
        discardEntry(entry, error.message);
      } else {
        blockedImageIds.add(entry.imageId);
        retryableError = error;
      }
    }
  }
  outbox.error = retryableError;
  clearTimeout(retryTimer);
  if (retryableError) retryTimer = setTimeout(flushOutbox, RETRY_INTERVAL_MS);
  updateState();
}

/** Compare and swap: validate `entry` against the stored image, and save it only if that is still current. */
async function sendEntry(entry) {
  const image = await fetchImage(entry.imageId);
  if (!outbox.entries.includes(entry)) return;
  if (isClaimedElsewhere(entry)) {
    // Only the other tab knows a draft's box, so this one cannot undo it.
    if (entry.edit.draft) discardedEdits.add(entry.edit);
    completeEntry(entry, image, entry.revision);
    return;
  }
  const edit = { ...entry.edit, boxes: omitDuplicates(entry.edit, image) };
  const isStale = entry.revision !== undefined && entry.revision !== image.revision;
  if (entry.edit.boxes?.length && !edit.boxes.length && !edit.flags) {
    showToast("That object already has a box.");
    discardedEdits.add(entry.edit);
    onImageSaved(image);
    removeEntry(entry);
  } else if (isStale && isApplied(edit, image) && (edit.boxes.length || isConfirmation(edit))) {
    entry.edit.boxes = edit.boxes;
    completeEntry(entry, image, entry.revision);
  } else if (hasConflict(edit, image) || (isStale && isConfirmation(edit))) {
    // A confirmation is a statement about all boxes, so any edit that the user has not seen invalidates it.
    onImageSaved(image);
    discardEntry(entry, "Another tab has saved a newer change, which is kept.");
  } else {
    await postEdit(entry, edit, image.revision);
  }
}

async function postEdit(entry, edit, baseRevision) {
  const id = entry.key.split(" ").at(-1); // The server ignores a repetition of the last edit's id.
  try {
    const image = await postJson(`images/${entry.imageId}/edits`, {
      id,
      ...serializeEdit(edit, baseRevision),
    });
    entry.edit.boxes = edit.boxes; // An undo must not remove the omitted duplicates.
    completeEntry(entry, image, image.revision - 1);
  } catch (error) {
    if (error.status !== HTTP_CONFLICT) throw error;
    await sendEntry(entry);
  }
}

/** Remove a saved `entry`, which was applied to `baseRevision`, and advance the entries behind it. */
function completeEntry(entry, image, baseRevision) {
  onImageSaved(image);
  removeEntry(entry);
  for (const other of getImageEntries(entry.imageId)) {
    if (other.revision !== baseRevision || image.revision <= baseRevision) continue;
    other.revision = baseRevision + 1;
    storeEntry(other);
  }
}
