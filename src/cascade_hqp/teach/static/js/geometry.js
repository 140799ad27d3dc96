// Pure functions on points `[x, y]` and boxes `[left, top, right, bottom]`.

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const computeArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);
export const computeSize = ([left, top, right, bottom]) => [right - left, bottom - top];
export const computeCenter = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2];
export const computeDistance = ([x0, y0], [x1, y1]) => Math.hypot(x1 - x0, y1 - y0);

export function containsPoint([left, top, right, bottom], [x, y]) {
  return left <= x && x <= right && top <= y && y <= bottom;
}

function computeIntersectionArea(first, second) {
  const width = Math.min(first[2], second[2]) - Math.max(first[0], second[0]);
  const height = Math.min(first[3], second[3]) - Math.max(first[1], second[1]);
  return Math.max(width, 0) * Math.max(height, 0);
}

export function computeIou(first, second) {
  const intersection = computeIntersectionArea(first, second);
  return intersection / (computeArea(first) + computeArea(second) - intersection);
}

/** Return the fraction of the smaller box that lies inside the larger one. */
export function computeContainment(first, second) {
  return computeIntersectionArea(first, second) / Math.min(computeArea(first), computeArea(second));
}

export function sortCorners([x0, y0, x1, y1]) {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

/** Clip a point or a box to an image of `size`. */
export function clipToImage(coordinates, size) {
  return coordinates.map((coordinate, index) => clamp(coordinate, 0, size[index % 2]));
}

/** Move `xyxy` by `offset`, as far as it stays inside an image of `size`. */
export function translateBox(xyxy, offset, size) {
  const clamped = offset.map((delta, axis) => clamp(delta, -xyxy[axis], size[axis] - xyxy[axis + 2]));
  return xyxy.map((coordinate, index) => coordinate + clamped[index % 2]);
}
