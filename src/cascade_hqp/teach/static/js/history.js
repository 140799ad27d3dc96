// Undo and redo, across images and classes.
//
// A step is `{ undo, redo, edit, isUndone }`. `undo` and `redo` may be asynchronous; `edit` is absent for classes.

import { isPermanentError } from "./api.js";
import { showError } from "./notifications.js";
import { discardedEdits } from "./outbox.js";
import { updateState } from "./state.js";

let steps = [];
let executionQueue = Promise.resolve();

const isUsable = (step) => !discardedEdits.has(step.edit);
export const getUndoStep = () => steps.findLast((step) => !step.isUndone && isUsable(step));
export const getRedoStep = () => steps.find((step) => step.isUndone && isUsable(step));

/** Record a change that was just made: last, or before the step of `nextEdit`, which depends on it. */
export function recordStep(step, nextEdit) {
  steps = steps.filter((other) => !other.isUndone);
  const nextIndex = nextEdit ? steps.findIndex((other) => other.edit === nextEdit) : -1;
  steps.splice(nextIndex < 0 ? steps.length : nextIndex, 0, step);
  updateState();
}

/** The step is chosen at the key press and executed in order, however long the previous one takes. */
function executeStep(step, action) {
  const wasUndone = step.isUndone;
  step.isUndone = action === "undo";
  executionQueue = executionQueue.then(async () => {
    try {
      await step[action]();
    } catch (error) {
      showError(`The ${action} failed. ${error.message}`);
      // A step that can never succeed must not block the earlier ones.
      if (isPermanentError(error)) steps = steps.filter((other) => other !== step);
      else step.isUndone = wasUndone;
    }
    updateState();
  });
}

export const undoStep = () => executeStep(getUndoStep(), "undo");
export const redoStep = () => executeStep(getRedoStep(), "redo");
