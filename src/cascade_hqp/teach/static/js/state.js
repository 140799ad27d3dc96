// The page's state. Modules change it through `updateState`, which runs every registered renderer.

export const state = {
  status: null, // The latest response of `GET status`.
  connectionError: null, // The message of the last failed status request.
  screen: "editor", // "editor" or "gallery".
  image: null, // The server's view of the open image, without unsaved edits.
  isOpening: true, // Whether an image is loading.
  isConfirmLocked: false, // See `lockConfirm` in navigation.js.
  galleryIds: null, // The ids of the filtered images, while the user steps through them.
  selectedId: null, // The id of a box or suggestion.
  previewBox: null, // The box that is being drawn (no `id`), moved or resized.
  pointer: null, // The mouse or crosshair position in stage pixels, which a zoom leaves valid.
  hasCrosshair: false, // Whether the keyboard set `pointer`.
  samCandidates: null, // `{ boxId, boxes, index }`: SAM's boxes for the last click.
  currentClassId: null, // The class of new boxes.
  isolatedClassId: null, // The hovered class of the sidebar. Other classes' boxes are hidden.
  confidence: 0.5,
  areBoxesHidden: false,
  isActionRunning: false, // Whether a button of the Finish dialog is waiting for the server.
  errors: [], // Messages about actions that were not applied, shown until dismissed.
};

export const IMAGE_STATE_NAMES = {
  new: "Not labelled",
  draft: "In progress",
  model: "Model-labelled",
  confirmed: "Confirmed",
  damaged: "Damaged",
};

let renderers = [];
let isRenderScheduled = false;

/** Register `render` to run after each update. With `runFirst` it precedes those that measure the layout. */
export function addRenderer(render, { runFirst = false } = {}) {
  if (runFirst) renderers.unshift(render);
  else renderers.push(render);
}

/** Apply `changes`, and render in a microtask, so the DOM is current before the next input event. */
export function updateState(changes = {}) {
  Object.assign(state, changes);
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    for (const render of renderers) {
      if (state.status) render();
    }
  });
}

export function canEdit() {
  return state.screen === "editor" && !state.isOpening && !!state.image && !state.image.read_error;
}

/** Resolve after the first update that makes `condition` true. */
export function waitForState(condition) {
  return new Promise((resolve) => {
    function checkCondition() {
      if (!condition()) return;
      renderers = renderers.filter((render) => render !== checkCondition);
      resolve();
    }
    addRenderer(checkCondition);
    updateState();
  });
}
