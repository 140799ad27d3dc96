// Opens images, and keeps the open one up to date.

import { buildImageUrl, fetchImage, getJson, isPermanentError, postJson, requestFocus } from "./api.js";
import { getElement } from "./dom.js";
import { getLabels } from "./labels.js";
import { showError } from "./notifications.js";
import { getImageEntries } from "./outbox.js";
import { state, updateState } from "./state.js";
import { mergeSuggestions, readSuggestions } from "./suggestions.js";

const CONFIRM_LOCK_MS = 400; // Longer than a double key press, shorter than a look at an image.

const visitedIds = [];
let latestRequestId = 0;
let isRefreshing = false;
let refreshedKey = null;
let preloaded = null;
let unlockTimer;

/** Ignore Enter briefly, or until the next edit, so that a double press cannot confirm an unseen image. */
export function lockConfirm() {
  updateState({ isConfirmLocked: true });
  clearTimeout(unlockTimer);
  unlockTimer = setTimeout(() => updateState({ isConfirmLocked: false }), CONFIRM_LOCK_MS);
}

/** Show the image `imageId`, which may be a promise. With null, show that no image is left. */
export async function openImage(imageId, { isBackward = false } = {}) {
  latestRequestId += 1;
  const requestId = latestRequestId;
  updateState({ screen: "editor", isOpening: true, selectedId: null, previewBox: null, samCandidates: null });
  try {
    const id = await imageId;
    const image = id ? await loadImage(id) : null;
    if (requestId !== latestRequestId) return;
    if (isBackward) visitedIds.pop();
    else if (state.image && state.image.id !== id) visitedIds.push(state.image.id);
    showImage(image);
  } finally {
    if (requestId === latestRequestId) updateState({ isOpening: false });
  }
}

function showImage(image) {
  if (image && !image.read_error) getElement("image").src = buildImageUrl(image.id, "screen");
  history.replaceState(null, "", `#${image?.id ?? ""}`);
  refreshedKey = null;
  if (image && image.id === state.image?.id) setImage(image);
  else updateState({ image: image && { ...image, suggestions: readSuggestions(image) } });
  lockConfirm();
  refreshImage();
}

async function loadImage(imageId) {
  requestFocus(imageId);
  // The pixels come first: decoding them can reveal damage, and the labels must be the latest.
  await preloadPixels(imageId);
  return fetchImage(imageId);
}

function preloadPixels(imageId) {
  if (preloaded?.imageId !== imageId) {
    const element = new Image();
    element.src = buildImageUrl(imageId, "screen");
    preloaded = { imageId, element, decoding: element.decode().catch(() => {}) };
  }
  return preloaded.decoding;
}

/** Open the image in the URL's fragment, or else the one that the server chooses. */
export async function openFirstImage() {
  const requestedId = location.hash.slice(1);
  const exists = /^\w+$/.test(requestedId) && (await fetchImage(requestedId).catch(() => false));
  await openImage(exists ? requestedId : getJson("first"));
}

function getAdjacentGalleryId(offset) {
  return state.galleryIds[state.galleryIds.indexOf(state.image?.id) + offset];
}

export function hasPreviousImage() {
  return state.galleryIds ? !!getAdjacentGalleryId(-1) : visitedIds.length > 0;
}

export async function openNextImage() {
  if (!state.galleryIds) await openImage(fetchImage(state.image.id).then((image) => image.next));
  else if (getAdjacentGalleryId(1)) await openImage(getAdjacentGalleryId(1));
  else updateState({ screen: "gallery", galleryIds: null });
}

export function openPreviousImage() {
  const imageId = state.galleryIds ? getAdjacentGalleryId(-1) : visitedIds.at(-1);
  return openImage(imageId, { isBackward: true });
}

/** Take the server's view of an image, if that image is open and the view is not outdated. */
export function setImage(image) {
  const previous = state.image;
  if (image.id !== previous?.id || image.revision < previous.revision) return;
  // Another tab may have rejected a suggestion, so its edits reset them to the server's.
  const isEditedElsewhere = image.revision > previous.revision && !getImageEntries(image.id).length;
  const isReset = isEditedElsewhere || image.confirmed !== previous.confirmed;
  let suggestions = readSuggestions(image);
  if (!isReset) {
    const { confidence, selectedId } = state;
    const visible = getLabels().suggestions;
    suggestions = mergeSuggestions({
      previous: previous.suggestions,
      visible,
      latest: suggestions,
      confidence,
      selectedId,
    });
  }
  updateState({ image: { ...image, suggestions } });
}

/** Fetch the latest suggestions and other tabs' edits, if the project has changed. */
export async function refreshImage() {
  const { image, status } = state;
  const key = `${image?.id} ${status.revision}`;
  if (!image || state.screen !== "editor" || isRefreshing || refreshedKey === key) return;
  isRefreshing = true;
  try {
    const latest = await postJson(`images/${image.id}/suggest`);
    setImage(latest);
    if (latest.next && !state.galleryIds && !state.isOpening) preloadPixels(latest.next);
  } catch (error) {
    if (!isPermanentError(error) && error.status < 500) return; // The status poll reports it, and retries this.
    showError(`The suggestions for ${image.name} could not be updated. ${error.message}`);
  } finally {
    isRefreshing = false;
  }
  refreshedKey = key;
  await refreshImage();
}
