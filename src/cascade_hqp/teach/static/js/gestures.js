// Pointer input on the image: draw, click, select, move, resize, pan and zoom.

import { getElement } from "./dom.js";
import { addBoxAtPointer, clickAtPointer, commitPreview } from "./editing.js";
import { clamp, clipToImage, computeDistance, containsPoint, sortCorners, translateBox } from "./geometry.js";
import { getSelectedBox } from "./labels.js";
import { canEdit, state, updateState } from "./state.js";
import { getEventPoint, panView, toImagePoint, zoomView } from "./viewport.js";

const MIN_DRAG_DISTANCE = 4; // In stage pixels. A shorter movement is a click.
const DOUBLE_CLICK_MS = 400;

const stage = getElement("stage");
let gesture = null;
let isSpaceHeld = false;
let lastPress = null;

/** `handle` is `[column, row]`: 0 for the near edge, 1 for the middle and 2 for the far edge. */
function resizeBox(xyxy, handle, point) {
  const corners = xyxy.map((coordinate, index) => {
    const axis = index % 2;
    const edge = index < 2 ? 0 : 2;
    return handle[axis] === edge ? point[axis] : coordinate;
  });
  return sortCorners(corners);
}

/** Return a function from the pointer's image position to the preview box, for a drag that `event` starts. */
function createPreviewBuilder(event) {
  const { size } = state.image;
  const start = toImagePoint(getEventPoint(event));
  const box = event.shiftKey ? null : getSelectedBox();
  const handle = event.target.dataset.handle?.split(",").map(Number);
  if (box && handle) return (end) => ({ ...box, xyxy: resizeBox(box.xyxy, handle, clipToImage(end, size)) });
  if (box && containsPoint(box.xyxy, start)) {
    return (end) => ({ ...box, xyxy: translateBox(box.xyxy, [end[0] - start[0], end[1] - start[1]], size) });
  }
  return (end) => ({ xyxy: sortCorners(clipToImage([...start, ...end], size)) });
}

export function cancelGesture() {
  gesture = null;
  updateState({ previewBox: null });
}

function updateCursor() {
  const box = state.pointer && canEdit() && getSelectedBox();
  if (isSpaceHeld || gesture?.isPan) stage.dataset.cursor = "grab";
  else if (box && containsPoint(box.xyxy, toImagePoint(state.pointer))) stage.dataset.cursor = "move";
  else stage.dataset.cursor = "";
}

/** Whether `event` is the second press of a double click, whose first press may have been on any element. */
function isSecondPress(event) {
  if (!lastPress || event.timeStamp - lastPress.timeStamp > DOUBLE_CLICK_MS) return false;
  return computeDistance(getEventPoint(event), getEventPoint(lastPress)) < MIN_DRAG_DISTANCE;
}

addEventListener("pointerdown", (event) => {
  lastPress = event;
});
// Only a deliberate second click follows a key press, as in: click, choose another class, click.
addEventListener("keydown", (event) => {
  if (!event.repeat) lastPress = null;
});

stage.addEventListener("pointerdown", (event) => {
  if (!canEdit() || event.target.closest("#tools")) return;
  const point = getEventPoint(event);
  gesture = {
    imageId: state.image.id,
    startPoint: point,
    lastPoint: point,
    isPan: isSpaceHeld || event.button !== 0,
    canClick: !event.target.dataset.handle && !isSecondPress(event),
    isDragging: false,
    buildPreview: createPreviewBuilder(event),
  };
  updateState({ pointer: point, hasCrosshair: false, previewBox: null });
  stage.setPointerCapture(event.pointerId);
  updateCursor();
});

stage.addEventListener("mousedown", (event) => {
  if (gesture && event.detail > 1) gesture.canClick = false; // The system's double-click time may be longer.
  if (getElement("picker").open) event.preventDefault(); // The name field keeps the focus.
});

stage.addEventListener("pointermove", (event) => {
  const point = getEventPoint(event);
  const isDrawingByKeyboard = state.hasCrosshair && state.previewBox;
  if (!isDrawingByKeyboard) updateState({ pointer: point, hasCrosshair: false });
  if (!canEdit()) return;
  if (gesture?.isPan) {
    panView([point[0] - gesture.lastPoint[0], point[1] - gesture.lastPoint[1]]);
    gesture.lastPoint = point;
  } else if (gesture?.imageId === state.image.id) {
    gesture.isDragging ||= computeDistance(point, gesture.startPoint) >= MIN_DRAG_DISTANCE;
    if (gesture.isDragging) updateState({ previewBox: gesture.buildPreview(toImagePoint(point)) });
  }
  updateCursor();
});

stage.addEventListener("pointerup", (event) => {
  if (!gesture) return;
  const { isPan, isDragging, canClick, imageId } = gesture;
  if (!isPan && canEdit() && imageId === state.image.id) {
    if (isDragging) commitPreview();
    else if (canClick && event.shiftKey) addBoxAtPointer({ isForced: true });
    else if (canClick) clickAtPointer();
  }
  cancelGesture();
  updateCursor();
});

stage.addEventListener("pointercancel", cancelGesture);
stage.addEventListener("pointerleave", () => {
  if (!state.hasCrosshair) updateState({ pointer: null });
});
stage.addEventListener("contextmenu", (event) => {
  if (canEdit()) event.preventDefault();
});

function handleWheel(event) {
  if (!canEdit()) return;
  event.preventDefault();
  // A touchpad pinch arrives as small deltas with `ctrlKey`.
  const delta = clamp(event.deltaY * (event.ctrlKey ? 5 : 1), -120, 120);
  zoomView(Math.exp(-delta / 400), getEventPoint(event));
}
stage.addEventListener("wheel", handleWheel, { passive: false });

for (const type of ["keydown", "keyup", "blur"]) {
  addEventListener(type, (event) => {
    if (type !== "blur" && event.code !== "Space") return;
    isSpaceHeld = type === "keydown" && [document.body, stage].includes(event.target);
    updateCursor();
  });
}
