// Runs the actions of the Finish dialog, each after all edits are saved.

import { refreshStatus } from "./classes.js";
import { createSpinner, getElement } from "./dom.js";
import { showError } from "./notifications.js";
import { flushOutbox, outbox } from "./outbox.js";
import { state, updateState, waitForState } from "./state.js";

/** Resolve once the outbox is empty, which includes pending clicks. Throw if it cannot be sent. */
async function saveAllEdits() {
  await flushOutbox();
  await waitForState(() => !outbox.entries.length || outbox.error || state.connectionError);
  if (outbox.entries.length) throw new Error(state.connectionError ?? outbox.error.message);
}

/** On a click of `button`, save all edits and then run `action`, with a spinner meanwhile. */
export function bindAction(button, action) {
  button.addEventListener("click", async () => {
    if (button.ariaDisabled === "true") return;
    const spinner = createSpinner();
    button.prepend(spinner);
    getElement("finish-error").textContent = "";
    updateState({ isActionRunning: true });
    try {
      await saveAllEdits();
      await action();
      await refreshStatus();
    } catch (error) {
      if (getElement("finish").open) getElement("finish-error").textContent = error.message;
      else showError(error.message);
    }
    spinner.remove();
    updateState({ isActionRunning: false });
  });
}
