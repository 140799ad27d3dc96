// Renders the boxes, their tags, the pending clicks and the crosshair over the image.

import { createSwatch, getClass } from "./classes.js";
import { createElement, formatPercent, getElement, joinClassNames, renderChildren, setText } from "./dom.js";
import { getDraftEntries } from "./drafts.js";
import { clamp, computeSize } from "./geometry.js";
import { getHoveredBox, getSelectedBox, getVisibleBoxes, isSuggestion } from "./labels.js";
import { addRenderer, canEdit, state } from "./state.js";
import { getStageSize, getVisibleRegion, toStagePoint, view } from "./viewport.js";

const MAX_TAGGED_BOXES = 40; // With more on screen, only active and flagged boxes get a tag.
const TAG_HEIGHT = 17;
const CHARACTER_WIDTH = 6.4;
const MIN_SIZE_FOR_EDGE_HANDLES = 36;
const TOOLBAR_MARGIN = 4;
const TOOLBAR_GAP = 10;
const HANDLE_CURSORS = [
  ["nwse", "ns", "nesw"],
  ["ew", null, "ew"],
  ["nesw", "ns", "nwse"],
];

/** Create the element of `box`, positioned in percent of a parent that has the image's aspect ratio. */
export function createBoxElement(box, [width, height], classNames = [], ...children) {
  const [left, top, right, bottom] = box.xyxy;
  const style = {
    "--color": getClass(box.category)?.color ?? "white",
    left: `${(100 * left) / width}%`,
    top: `${(100 * top) / height}%`,
    width: `${(100 * (right - left)) / width}%`,
    height: `${(100 * (bottom - top)) / height}%`,
  };
  const isIgnored = box.iscrowd || box.difficult;
  const className = joinClassNames(
    "box",
    isSuggestion(box) && "suggested",
    isIgnored && "ignored",
    ...classNames,
  );
  return createElement("div", { className, style }, ...children);
}

function createHandles({ xyxy }) {
  const [isWide, isTall] = computeSize(xyxy).map(
    (length) => length * view.scale >= MIN_SIZE_FOR_EDGE_HANDLES,
  );
  return HANDLE_CURSORS.flatMap((cursors, row) =>
    cursors.map((cursor, column) => {
      if (!cursor || (column === 1 && !isWide) || (row === 1 && !isTall)) return null;
      const style = { left: `${50 * column}%`, top: `${50 * row}%`, cursor: `${cursor}-resize` };
      return createElement("div", {
        className: "handle",
        style,
        attributes: { "data-handle": [column, row] },
      });
    }),
  );
}

const isFlagged = (box) => box.id in state.image.label_issues;

function formatTag(box) {
  const { name } = getClass(box.category);
  if (isSuggestion(box))
    return state.image.confirmed ? `${name}: missed?` : `${name} ${formatPercent(box.score)}`;
  if (isFlagged(box)) {
    const predictedClass = getClass(state.image.label_issues[box.id]);
    return predictedClass ? `${name}: or ${predictedClass.name}?` : name;
  }
  if (box.iscrowd) return `${name} (crowd)`;
  return box.difficult ? `${name} (difficult)` : name;
}

/** Create a tag for each active or flagged box, and for as many others as fit without overlapping. */
function createTags(boxes, activeIds) {
  const isActive = (box) => activeIds.includes(box.id);
  const getPriority = (box) => 2 * isActive(box) + isFlagged(box);
  const occupied = [];
  const tags = [];
  for (const box of boxes.toSorted((a, b) => getPriority(b) - getPriority(a))) {
    const isOptional = getPriority(box) === 0;
    if (isOptional && boxes.length > MAX_TAGGED_BOXES) break;
    const text = formatTag(box);
    const width = text.length * CHARACTER_WIDTH + 10;
    const [left, boxTop, boxRight] = box.xyxy.map((coordinate) => coordinate * view.scale);
    const top = Math.max(boxTop - TAG_HEIGHT, -view.top);
    const right = left + width;
    const overlaps = (other) =>
      left < other.right && other.left < right && Math.abs(top - other.top) < TAG_HEIGHT;
    const isTooWide = width > 3 * (boxRight - left) + 24;
    if (isOptional && (isTooWide || occupied.some(overlaps))) continue;
    occupied.push({ left, top, right });
    const className = joinClassNames(
      "tag",
      isSuggestion(box) && "suggested",
      isFlagged(box) && "flagged",
      isActive(box) && "active",
    );
    const style = { "--color": getClass(box.category).color, left: `${left}px`, top: `${top}px` };
    tags.push(createElement("div", { className, style }, text));
  }
  return tags;
}

function createDraftElement(draft) {
  if (draft.xyxy) return createBoxElement(draft, state.image.size, ["draft"]);
  const [left, top] = draft.point.map((coordinate) => `${coordinate * view.scale}px`);
  const style = { left, top, "--color": getClass(draft.category)?.color ?? "white" };
  return createElement("div", { className: "spinner pending", style });
}

function getBoxesOnStage() {
  const { previewBox, isolatedClassId, selectedId } = state;
  const [left, top, right, bottom] = getVisibleRegion();
  return getVisibleBoxes()
    .filter((box) => [null, getClass(box.category).id].includes(isolatedClassId) || box.id === selectedId)
    .map((box) => (box.id === previewBox?.id ? previewBox : box))
    .filter(({ xyxy }) => xyxy[2] >= left && xyxy[3] >= top && xyxy[0] <= right && xyxy[1] <= bottom);
}

function renderBoxes(selectedId) {
  const { image, previewBox } = state;
  const boxes = getBoxesOnStage();
  const drafts = getDraftEntries(image.id).map((entry) => entry.edit.draft);
  const hoveredId = previewBox ? undefined : getHoveredBox()?.id;
  const classNames = boxes.map((box) => getClass(box.category).name);
  const container = getElement("boxes");
  container.classList.toggle("has-selection", !!selectedId);
  const inputs = [
    boxes,
    classNames,
    previewBox,
    drafts,
    selectedId,
    hoveredId,
    view,
    image.label_issues,
    image.confirmed,
  ];
  renderChildren(container, inputs, () => {
    const elements = boxes.map((box) => {
      const isSelected = box.id === selectedId;
      const modifiers = [
        isSelected && "selected",
        box.id === hoveredId && "hovered",
        isFlagged(box) && "flagged",
      ];
      return createBoxElement(box, image.size, modifiers, isSelected && createHandles(box));
    });
    if (previewBox && !previewBox.id) {
      elements.push(
        createBoxElement({ ...previewBox, category: state.currentClassId }, image.size, ["draft"]),
      );
    }
    return [...elements, ...createTags(boxes, [selectedId, hoveredId]), ...drafts.map(createDraftElement)];
  });
}

/** Position the selected box's buttons below it, or above it if the stage ends there. */
function renderToolbar(box) {
  const toolbar = getElement("tools");
  toolbar.hidden = !box || !!state.previewBox;
  if (toolbar.hidden) return;
  const entry = getClass(box.category);
  renderChildren(getElement("tool-class"), [entry.name, entry.color], () => [
    createSwatch(entry),
    createElement("span", { className: "name" }, entry.name),
    createElement("kbd", {}, "C"),
  ]);
  getElement("tool-accept").hidden = !isSuggestion(box);
  setText(getElement("tool-remove"), isSuggestion(box) ? "Reject" : "Delete");
  const [left, top] = toStagePoint(box.xyxy.slice(0, 2));
  const [right, bottom] = toStagePoint(box.xyxy.slice(2));
  const [stageWidth, stageHeight] = getStageSize();
  const maxLeft = stageWidth - toolbar.offsetWidth - TOOLBAR_MARGIN;
  const maxTop = stageHeight - toolbar.offsetHeight - TOOLBAR_MARGIN;
  const below = bottom + TOOLBAR_GAP;
  const above = top - TAG_HEIGHT - toolbar.offsetHeight - TOOLBAR_MARGIN;
  toolbar.style.left = `${clamp((left + right - toolbar.offsetWidth) / 2, TOOLBAR_MARGIN, maxLeft)}px`;
  toolbar.style.top = `${clamp(below <= maxTop ? below : above, TOOLBAR_MARGIN, maxTop)}px`;
}

function renderCrosshair() {
  const crosshair = getElement("crosshair");
  crosshair.hidden = !canEdit() || !state.hasCrosshair;
  if (crosshair.hidden) return;
  crosshair.style.left = `${state.pointer[0]}px`;
  crosshair.style.top = `${state.pointer[1]}px`;
}

addRenderer(() => {
  const selectedBox = canEdit() ? getSelectedBox() : undefined;
  if (canEdit()) renderBoxes(selectedBox?.id);
  renderToolbar(selectedBox);
  renderCrosshair();
});
