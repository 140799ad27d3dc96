// Keyboard equivalents of the pointer gestures: a crosshair that draws and clicks, and moving and resizing by steps.

import { addBoxAtPointer, commitPreview, MIN_BOX_STAGE_PIXELS } from "./editing.js";
import { clamp, clipToImage, sortCorners, translateBox } from "./geometry.js";
import { getSelectedBox } from "./labels.js";
import { canEdit, state, updateState } from "./state.js";
import {
  getStageCenter,
  getStageSize,
  panView,
  revealBox,
  toImagePoint,
  toStagePoint,
  view,
} from "./viewport.js";

const STEP_STAGE_PIXELS = 4;
const MAX_ACCELERATION = 6;
const EDGE_MARGIN = 12; // The view pans to keep the crosshair this far inside the stage.

let firstCorner = null;
let hasUncommittedSteps = false; // False for the preview of a pointer drag.

export const isDrawing = () => state.hasCrosshair && !!state.previewBox && !state.previewBox.id;

/** Return one step in `direction`, in whole image pixels. It grows with the `repeatCount` of a held key. */
function computeStep(direction, repeatCount) {
  const acceleration = Math.min(1 + Math.floor(repeatCount / 3), MAX_ACCELERATION);
  const length = Math.max(Math.round(STEP_STAGE_PIXELS / view.scale), 1) * acceleration;
  return direction.map((sign) => sign * length);
}

function getCrosshairPoint() {
  const point = toImagePoint(state.pointer ?? getStageCenter());
  return clipToImage(point.map(Math.round), state.image.size);
}

function setCrosshair(imagePoint) {
  const stageSize = getStageSize();
  const panOffset = toStagePoint(imagePoint).map(
    (coordinate, axis) => clamp(coordinate, EDGE_MARGIN, stageSize[axis] - EDGE_MARGIN) - coordinate,
  );
  if (panOffset.some(Boolean)) panView(panOffset);
  updateState({ pointer: toStagePoint(imagePoint), hasCrosshair: true });
}

function moveCrosshair(step) {
  const [x, y] = getCrosshairPoint();
  const point = clipToImage([x + step[0], y + step[1]], state.image.size);
  if (isDrawing()) updateState({ previewBox: { xyxy: sortCorners([...firstCorner, ...point]) } });
  setCrosshair(point);
}

/** Set the first corner of a new box at the crosshair, or finish that box. */
export function toggleDrawing() {
  if (isDrawing()) {
    commitPreview();
    return;
  }
  firstCorner = getCrosshairPoint();
  setCrosshair(firstCorner);
  updateState({ selectedId: null, previewBox: { xyxy: [...firstCorner, ...firstCorner] } });
}

export function addBoxAtCrosshair() {
  if (!state.pointer) setCrosshair(getCrosshairPoint());
  addBoxAtPointer();
}

function previewSelection(transform) {
  const box = state.previewBox ?? getSelectedBox();
  const xyxy = transform(box.xyxy);
  updateState({ previewBox: { ...box, xyxy } });
  revealBox(xyxy);
  hasUncommittedSteps = true;
}

/** Move the selected box, or else the crosshair. */
export function moveByStep(direction, repeatCount) {
  const step = computeStep(direction, repeatCount);
  if (getSelectedBox()) previewSelection((xyxy) => translateBox(xyxy, step, state.image.size));
  else moveCrosshair(step);
}

/** Move the bottom right corner of the selected box. */
export function resizeByStep(direction, repeatCount) {
  const step = computeStep(direction, repeatCount);
  previewSelection((xyxy) => {
    const corner = step.map((delta, axis) => {
      const minimum = Math.min(xyxy[axis] + MIN_BOX_STAGE_PIXELS / view.scale, xyxy[axis + 2]);
      return clamp(xyxy[axis + 2] + delta, minimum, state.image.size[axis]);
    });
    return [xyxy[0], xyxy[1], ...corner];
  });
}

/** Save the steps of a held key as one edit, which is one undo step. */
export function commitSteps() {
  if (hasUncommittedSteps && canEdit()) commitPreview();
  hasUncommittedSteps = false;
}

for (const type of ["keyup", "blur", "pointerdown"]) addEventListener(type, commitSteps, { capture: true });
