// The gallery: all images, filtered and paginated.

import { buildImageUrl, getJson } from "./api.js";
import { getActiveClasses, getClass } from "./classes.js";
import { createElement, formatCount, formatNumber, getElement, renderChildren, setText } from "./dom.js";
import { openImage } from "./navigation.js";
import { createBoxElement } from "./overlay.js";
import { addRenderer, IMAGE_STATE_NAMES, state, updateState } from "./state.js";

const MIN_REFRESH_INTERVAL_MS = 1500; // While the models run, the revision changes many times a second.
const MAX_LISTED_CLASSES = 8;

const filterForm = getElement("filters");
let pageIndex = 0;
let response = null;
let lastRequest = { query: null, revision: null, time: 0 };
let isLoading = false;

export function hasGalleryPage(offset) {
  const index = pageIndex + offset;
  return !!response && index >= 0 && index * response.page_size < response.ids.length;
}

export function turnGalleryPage(offset) {
  pageIndex += offset;
  updateState();
}

async function fetchPage() {
  const filters = Object.fromEntries([...new FormData(filterForm)].filter(([, value]) => value));
  const query = JSON.stringify([filters, pageIndex]);
  const { revision } = state.status;
  const isFresh =
    lastRequest.revision === revision || Date.now() - lastRequest.time < MIN_REFRESH_INTERVAL_MS;
  if (isLoading || state.connectionError || (lastRequest.query === query && isFresh)) return;
  isLoading = true;
  const requestedIndex = pageIndex;
  if (lastRequest.query !== query) getElement("cards").scrollTop = 0;
  lastRequest = { query, revision, time: Date.now() };
  try {
    response = await getJson("images", { ...filters, page: pageIndex });
    if (pageIndex === requestedIndex) pageIndex = response.page;
  } finally {
    isLoading = false;
    updateState();
  }
}

function createThumbnail({ id, size, boxes }) {
  const pixels = createElement("img", { loading: "lazy", alt: "", src: buildImageUrl(id, "thumbnail") });
  const boxElements = boxes.filter((box) => getClass(box.category)).map((box) => createBoxElement(box, size));
  return createElement(
    "div",
    { className: "thumbnail", style: { "--ratio": size[0] / size[1] } },
    pixels,
    boxElements,
  );
}

function openCard(imageId) {
  updateState({ galleryIds: response.ids });
  return openImage(imageId);
}

function createCard(image) {
  const preview = image.state === "damaged" ? "Cannot be read" : createThumbnail(image);
  const badgeState = image.flagged ? "flagged" : image.state;
  const badgeText = image.flagged ? "Check" : IMAGE_STATE_NAMES[image.state];
  const badge = createElement(
    "span",
    { className: "badge", attributes: { "data-state": badgeState } },
    badgeText,
  );
  return createElement(
    "button",
    {
      className: "card",
      title: image.name,
      onclick: () => openCard(image.id),
      attributes: { "data-focus-key": image.id },
    },
    createElement("div", { className: "preview" }, preview),
    createElement(
      "div",
      { className: "caption" },
      createElement("span", { className: "name" }, image.name),
      badge,
    ),
  );
}

/** Return the limits of the label check, so that an empty result is not taken for correct labels. */
function describeReview({ running, unchecked_classes: uncheckedIds }) {
  const names = uncheckedIds.map((id) => getClass(id)?.name).filter(Boolean);
  const sentences = running ? ["The check is still running."] : [];
  if (names.length) {
    const omittedCount = names.length - MAX_LISTED_CLASSES;
    const list =
      names.slice(0, MAX_LISTED_CLASSES).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
    sentences.push(`It cannot judge these classes yet: ${list}. Confirm more images of them.`);
  }
  return sentences.join(" ");
}

function createEmptyNotice(isReview) {
  let title = "No images match";
  let text = "Try other filters.";
  if (isReview) {
    title = state.status.review.running ? "Checking the labels" : "No label is flagged";
    text = "A label is flagged when the other confirmed images clearly contradict it.";
  }
  return createElement(
    "div",
    { className: "notice" },
    createElement("h2", {}, title),
    createElement("p", {}, text),
  );
}

function renderOptions(select, options) {
  const { value } = select;
  renderChildren(select, options, () =>
    options.map(([key, text]) => new Option(text, key, false, String(key) === value)),
  );
}

function renderFilters() {
  const { states, flagged_count: flaggedCount } = state.status;
  const stateOptions = Object.entries(IMAGE_STATE_NAMES).filter(
    ([name]) => name !== "damaged" || states.damaged,
  );
  const classOptions = getActiveClasses().map(({ id, name }) => [id, name]);
  renderOptions(filterForm.elements.state, [["", "All states"], ...stateOptions]);
  renderOptions(filterForm.elements.category, [["", "All classes"], ...classOptions]);
  setText(getElement("flagged-count"), flaggedCount ? formatNumber(flaggedCount) : "");
}

function renderCards() {
  const { cards, ids } = response;
  const { review } = state.status;
  const isReview = filterForm.elements.only.value === "flagged";
  setText(getElement("review-note"), isReview ? describeReview(review) : "");
  const inputs = cards.length ? cards : [isReview, review.running];
  renderChildren(getElement("cards"), inputs, () =>
    cards.length ? cards.map(createCard) : createEmptyNotice(isReview),
  );
  const offset = response.page * response.page_size;
  const range =
    ids.length > cards.length
      ? `${formatNumber(offset + 1)} to ${formatNumber(offset + cards.length)} of `
      : "";
  setText(getElement("range"), range + formatCount(ids.length, "image"));
}

addRenderer(() => {
  if (state.screen !== "gallery") return;
  renderFilters();
  fetchPage();
  if (response) renderCards();
});

filterForm.addEventListener("submit", (event) => event.preventDefault());
filterForm.addEventListener("input", () => turnGalleryPage(-pageIndex));
