// Zoom and pan, and the conversions between stage pixels and image pixels.

import { buildImageUrl, requestFocus } from "./api.js";
import { getElement } from "./dom.js";
import { clamp, clipToImage, computeCenter, containsPoint } from "./geometry.js";
import { addRenderer, canEdit, state, updateState } from "./state.js";

const FIT_MARGIN = 18;
const MIN_VISIBLE_PIXELS = 72; // Panning leaves this much of the image on the stage.
const MAX_SCALE = 24;
const PIXELATED_SCALE = 4;
const SAM_REGION_ZOOM = 2; // From this multiple of the fitting scale, SAM gets only the visible region.
const IDLE_DELAY_MS = 250;

/** The image pixel `[x, y]` is at `[left + x * scale, top + y * scale]` of the stage. */
export const view = { scale: 1, left: 0, top: 0 };

const stage = getElement("stage");
let fittedImageId = null;
let isFitted = true;
let idleTimer;

export const getStageSize = () => [stage.clientWidth, stage.clientHeight];
export const getStageCenter = () => computeCenter([0, 0, ...getStageSize()]);
export const toImagePoint = ([x, y]) => [(x - view.left) / view.scale, (y - view.top) / view.scale];
export const toStagePoint = ([x, y]) => [view.left + x * view.scale, view.top + y * view.scale];

export function getEventPoint({ clientX, clientY }) {
  const { left, top } = stage.getBoundingClientRect();
  return [clientX - left, clientY - top];
}

function computeFittingScale() {
  const scales = getStageSize().map((length, axis) => (length - 2 * FIT_MARGIN) / state.image.size[axis]);
  return Math.min(...scales);
}

/** Only the fitted view is centered: centering a zoomed one would move the point under the pointer. */
function setView(scale, offset) {
  isFitted = scale <= computeFittingScale();
  const [left, top] = getStageSize().map((stageLength, axis) => {
    const imageLength = state.image.size[axis] * scale;
    if (isFitted) return (stageLength - imageLength) / 2;
    const visibleLength = Math.min(MIN_VISIBLE_PIXELS, imageLength);
    return clamp(offset[axis], visibleLength - imageLength, stageLength - visibleLength);
  });
  Object.assign(view, { scale, left, top });
  clearTimeout(idleTimer);
  idleTimer = setTimeout(prepareVisibleRegion, IDLE_DELAY_MS);
  updateState();
}

export const fitImage = () => setView(computeFittingScale(), [0, 0]);
export const panView = ([x, y]) => setView(view.scale, [view.left + x, view.top + y]);

/** Multiply the scale by `factor`, keeping the stage point `anchor` fixed. */
export function zoomView(factor, anchor = getStageCenter()) {
  const fittingScale = computeFittingScale();
  const scale = clamp(view.scale * factor, fittingScale, Math.max(MAX_SCALE, fittingScale));
  const [x, y] = toImagePoint(anchor);
  setView(scale, [anchor[0] - x * scale, anchor[1] - y * scale]);
}

/** Center `xyxy` unless it is fully visible. */
export function revealBox(xyxy) {
  const region = getVisibleRegion();
  if (containsPoint(region, xyxy.slice(0, 2)) && containsPoint(region, xyxy.slice(2))) return;
  const boxCenter = toStagePoint(computeCenter(xyxy));
  panView(getStageCenter().map((coordinate, axis) => coordinate - boxCenter[axis]));
}

export function getVisibleRegion() {
  const topLeft = toImagePoint([0, 0]).map(Math.floor);
  const bottomRight = toImagePoint(getStageSize()).map(Math.ceil);
  return clipToImage([...topLeft, ...bottomRight], state.image.size);
}

/** Return the region that SAM should encode, or null for the whole image. */
export function getSamRegion() {
  return view.scale >= SAM_REGION_ZOOM * computeFittingScale() ? getVisibleRegion() : null;
}

/** Let SAM encode the visible region early, and load the full resolution if the scale needs it. */
async function prepareVisibleRegion() {
  if (!canEdit()) return;
  const { id, size } = state.image;
  requestFocus(id, getSamRegion());
  const element = getElement("image");
  const fullUrl = buildImageUrl(id, "full");
  const requiredWidth = size[0] * Math.min(1, view.scale * devicePixelRatio);
  const isSufficient = !element.naturalWidth || element.naturalWidth >= requiredWidth;
  if (isSufficient || element.getAttribute("src") === fullUrl) return;
  const fullImage = new Image();
  fullImage.src = fullUrl;
  try {
    await fullImage.decode();
  } catch {
    return; // The reduced image stays on screen.
  }
  if (state.image?.id === id) element.src = fullUrl;
}

const isImageOnStage = () => !!state.image?.size && stage.clientWidth > 0;

new ResizeObserver(() => {
  if (!isImageOnStage()) return;
  if (isFitted) fitImage();
  else zoomView(1);
}).observe(stage);

addRenderer(() => {
  if (!isImageOnStage()) return;
  if (fittedImageId !== state.image.id) fitImage();
  fittedImageId = state.image.id;
  const [width, height] = state.image.size.map((length) => `${length * view.scale}px`);
  Object.assign(getElement("plane").style, { width, height, left: `${view.left}px`, top: `${view.top}px` });
  getElement("image").classList.toggle("magnified", view.scale > PIXELATED_SCALE && !isFitted);
});
