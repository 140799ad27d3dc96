// The table of everything that a key or a `data-command` button does. The help dialog is built from it.
//
// A command has `run(keyPress)`, and optionally `keys`, a help `text`, `isEnabled()`, and `repeats` while held.
// In `keys`, "mod" is Ctrl or ⌘, and "arrows" stands for all four; `keyPress` then has their `direction`.

import { askForClass } from "./class-picker.js";
import { getActiveClasses } from "./classes.js";
import { addBoxAtCrosshair, isDrawing, moveByStep, resizeByStep, toggleDrawing } from "./crosshair.js";
import { getElement, setEnabled } from "./dom.js";
import * as editing from "./editing.js";
import { openFinishDialog } from "./finish.js";
import { hasGalleryPage, turnGalleryPage } from "./gallery.js";
import { clamp } from "./geometry.js";
import { cancelGesture } from "./gestures.js";
import { getRedoStep, getUndoStep, redoStep, undoStep } from "./history.js";
import { getLabels, getSelectedBox, getTargetBox, isSuggestion } from "./labels.js";
import {
  hasPreviousImage,
  lockConfirm,
  openFirstImage,
  openNextImage,
  openPreviousImage,
} from "./navigation.js";
import { dismissErrors } from "./notifications.js";
import { discardAllEntries } from "./outbox.js";
import { choosePreviewFile } from "./preview.js";
import { addRenderer, canEdit, state, updateState } from "./state.js";
import { fitImage, panView, zoomView } from "./viewport.js";

const ZOOM_FACTOR = 1.5;
const PAN_STAGE_PIXELS = 60;
const PAN_OFFSETS = { i: [0, 1], j: [1, 0], k: [0, -1], l: [-1, 0] };
const CONFIDENCE_STEP_PERCENT = 5;

const isInEditor = () => state.screen === "editor" && !state.isOpening;
const isInGallery = () => state.screen === "gallery";
const canConfirm = () => canEdit() && !state.isConfirmLocked && !editing.isConfirming() && !state.previewBox;
const zoomByKey = (factor) => zoomView(factor, state.hasCrosshair ? state.pointer : undefined);

function setConfidence(percent) {
  updateState({ confidence: clamp(Math.round(percent), 5, 100) / 100 });
}

async function chooseClass() {
  const classId = await askForClass(
    canEdit() && getSelectedBox() ? "Class of this box" : "Class of new boxes",
  );
  if (classId !== null) editing.applyClass(classId);
}

function applyNumberedClass({ key }) {
  const entry = getActiveClasses()[(Number(key) + 9) % 10];
  if (entry) editing.applyClass(entry.id);
}

/** Cancel the innermost of: the box being drawn, the selection, the error messages, the crosshair. */
function cancelCurrent() {
  if (!state.previewBox) {
    if (getSelectedBox()) updateState({ selectedId: null });
    else if (state.errors.length) dismissErrors();
    else if (state.hasCrosshair) updateState({ hasCrosshair: false, pointer: null });
  }
  cancelGesture();
}

export const COMMAND_GROUPS = {
  Images: {
    confirm: {
      keys: ["enter"],
      text: "Accept the suggestions and confirm",
      run: editing.confirmImage,
      isEnabled: canConfirm,
    },
    skip: {
      keys: ["arrowright"],
      text: "Skip",
      run: openNextImage,
      isEnabled: () => isInEditor() && !isDrawing() && (state.galleryIds || state.image?.next),
    },
    back: {
      keys: ["arrowleft"],
      text: "Go back",
      run: openPreviousImage,
      isEnabled: () => isInEditor() && !isDrawing() && hasPreviousImage(),
    },
    unconfirm: {
      keys: ["u"],
      text: "Take back the confirmation",
      run: editing.unconfirmImage,
      isEnabled: () => canEdit() && getLabels().confirmed,
    },
    toggleGallery: {
      keys: ["g"],
      text: "Gallery",
      run: () => updateState({ screen: isInGallery() ? "editor" : "gallery" }),
    },
    finish: { keys: ["e"], text: "Label the rest, train, and download", run: openFinishDialog },
    preview: { keys: ["t"], text: "Try the model on a new image", run: choosePreviewFile },
    undo: { keys: ["mod+z"], text: "Undo", run: undoStep, isEnabled: getUndoStep, repeats: true },
    redo: {
      keys: ["mod+shift+z", "mod+y"],
      text: "Redo",
      run: redoStep,
      isEnabled: getRedoStep,
      repeats: true,
    },
  },
  Boxes: {
    accept: {
      keys: ["a"],
      text: "Accept the selected or hovered suggestion",
      run: editing.acceptTarget,
      isEnabled: () => canEdit() && getTargetBox() && isSuggestion(getTargetBox()),
    },
    remove: {
      keys: ["x", "delete", "backspace"],
      text: "Delete the selected or hovered box",
      run: editing.removeTarget,
      isEnabled: canEdit,
    },
    nextCandidate: {
      keys: ["w"],
      text: "Try SAM's other boxes for the last click",
      run: editing.useNextCandidate,
      isEnabled: () => canEdit() && editing.hasOtherCandidates(),
    },
    numberedClass: {
      keys: [..."1234567890"],
      keyLabel: "1 … 9, 0",
      text: "Class of the selected box, or of new ones",
      run: applyNumberedClass,
    },
    chooseClass: { keys: ["c"], text: "Find or add a class", run: chooseClass },
    nextBox: {
      keys: ["arrowdown"],
      text: "Select the next box",
      run: () => editing.selectAdjacentBox(1),
      isEnabled: () => canEdit() && !isDrawing(),
      repeats: true,
    },
    previousBox: {
      keys: ["arrowup"],
      text: "Select the previous box",
      run: () => editing.selectAdjacentBox(-1),
      isEnabled: () => canEdit() && !isDrawing(),
      repeats: true,
    },
    cancel: { keys: ["escape"], text: "Cancel, deselect, or dismiss a message", run: cancelCurrent },
  },
  "Without a mouse": {
    move: {
      keys: ["shift+arrows"],
      text: "Move the selected box, or the crosshair",
      run: ({ direction, repeatCount }) => moveByStep(direction, repeatCount),
      isEnabled: canEdit,
      repeats: true,
    },
    resize: {
      keys: ["mod+shift+arrows"],
      text: "Resize the selected box",
      run: ({ direction, repeatCount }) => resizeByStep(direction, repeatCount),
      isEnabled: () => canEdit() && getSelectedBox(),
      repeats: true,
    },
    draw: {
      keys: ["b"],
      text: "Start or finish a box at the crosshair",
      run: toggleDrawing,
      isEnabled: canEdit,
    },
    segment: {
      keys: ["s"],
      text: "Let SAM find the box at the crosshair",
      run: addBoxAtCrosshair,
      isEnabled: () => canEdit() && !isDrawing(),
    },
  },
  View: {
    lowerConfidence: {
      keys: ["["],
      text: "More suggestions",
      run: () => setConfidence(100 * state.confidence - CONFIDENCE_STEP_PERCENT),
      repeats: true,
    },
    raiseConfidence: {
      keys: ["]"],
      text: "Fewer suggestions",
      run: () => setConfidence(100 * state.confidence + CONFIDENCE_STEP_PERCENT),
      repeats: true,
    },
    toggleBoxes: {
      keys: ["h"],
      text: "Hide or show the boxes",
      run: () => updateState({ areBoxesHidden: !state.areBoxesHidden, selectedId: null }),
      isEnabled: canEdit,
    },
    zoomIn: {
      keys: ["+", "="],
      text: "Zoom in",
      run: () => zoomByKey(ZOOM_FACTOR),
      isEnabled: canEdit,
      repeats: true,
    },
    zoomOut: {
      keys: ["-"],
      text: "Zoom out",
      run: () => zoomByKey(1 / ZOOM_FACTOR),
      isEnabled: canEdit,
      repeats: true,
    },
    pan: {
      keys: Object.keys(PAN_OFFSETS),
      keyLabel: "I J K L",
      text: "Pan up, left, down, right",
      run: ({ key }) => panView(PAN_OFFSETS[key].map((sign) => sign * PAN_STAGE_PIXELS)),
      isEnabled: canEdit,
      repeats: true,
    },
    fit: { keys: ["f"], text: "Fit the image", run: fitImage, isEnabled: canEdit },
  },
};

const UNLISTED_COMMANDS = {
  help: { keys: ["?"], run: () => getElement("help").showModal() },
  editor: { run: () => updateState({ screen: "editor" }) },
  gallery: { run: () => updateState({ screen: "gallery" }) },
  resume: { run: openFirstImage },
  leaveGalleryOrder: { run: () => updateState({ galleryIds: null }) },
  dismissErrors: { run: dismissErrors },
  discardEdits: { run: discardAllEntries },
  moveCorner: {
    keys: ["arrows"],
    run: ({ direction, repeatCount }) => moveByStep(direction, repeatCount),
    isEnabled: () => canEdit() && isDrawing(),
    repeats: true,
  },
  finishDrawing: {
    keys: ["enter"],
    run: () => {
      toggleDrawing();
      lockConfirm();
    },
    isEnabled: () => canEdit() && isDrawing(),
  },
  previousPage: {
    keys: ["arrowleft"],
    run: () => turnGalleryPage(-1),
    isEnabled: () => isInGallery() && hasGalleryPage(-1),
  },
  nextPage: {
    keys: ["arrowright"],
    run: () => turnGalleryPage(1),
    isEnabled: () => isInGallery() && hasGalleryPage(1),
  },
};

export const COMMANDS = Object.assign({}, UNLISTED_COMMANDS, ...Object.values(COMMAND_GROUPS));

export function isCommandEnabled(command) {
  return !!state.status && (!command.isEnabled || !!command.isEnabled());
}

addEventListener("click", (event) => {
  const control = event.target.closest("button, input[type=range], .segments label");
  if (!control) return;
  // After a mouse click, Enter should confirm the image and not press the control again.
  const isMouseClick = event.detail > 0;
  if (isMouseClick && !control.closest("dialog")) control.blur();
  if (control.matches("[data-close]")) control.closest("dialog").close();
  const command = COMMANDS[control.dataset.command];
  if (command && isCommandEnabled(command)) command.run();
  // A control that the keyboard activates may disappear, and a second Enter would then reach the editor.
  if (!isMouseClick) lockConfirm();
});

addEventListener("pointerdown", ({ target, offsetX, offsetY }) => {
  if (!target.matches("dialog:modal") || target.ariaBusy === "true") return;
  const isOnBackdrop =
    offsetX < 0 || offsetY < 0 || offsetX > target.offsetWidth || offsetY > target.offsetHeight;
  if (isOnBackdrop) target.close();
});

getElement("confidence").addEventListener("input", (event) => setConfidence(event.target.valueAsNumber));

addRenderer(() => {
  for (const button of document.querySelectorAll("[data-command]")) {
    setEnabled(button, isCommandEnabled(COMMANDS[button.dataset.command]));
  }
});
