// The entry point: starts the page and polls the server's status.

import { refreshStatus } from "./classes.js";
import "./keyboard.js";
import "./help.js";
import { openFirstImage, refreshImage, setImage } from "./navigation.js";
import { showError } from "./notifications.js";
import { flushOutbox, openOutbox } from "./outbox.js";
import { restoreSettings } from "./settings.js";
import "./sidebar.js";
import { state, updateState } from "./state.js";
import { renderAlerts } from "./status-bars.js";

const POLL_INTERVAL_MS = 200;
const RECONNECT_INTERVAL_MS = 1500;

async function startPage() {
  restoreSettings(state.status.id);
  openOutbox(state.status.id, setImage);
  await flushOutbox();
  await openFirstImage();
}

async function pollStatus() {
  const previousStatus = state.status;
  try {
    if (!document.hidden || !previousStatus) await refreshStatus();
  } catch (error) {
    updateState({ connectionError: error.message });
    renderAlerts(); // Renderers do not run before the first status.
  }
  setTimeout(pollStatus, state.connectionError ? RECONNECT_INTERVAL_MS : POLL_INTERVAL_MS);
  if (state.connectionError) return;
  const isWaitingForImport =
    previousStatus?.importing && !state.image && !state.isOpening && state.screen === "editor";
  if (!previousStatus) await startPage();
  else if (isWaitingForImport && state.status.states.model) await openFirstImage();
  else await refreshImage();
}

addEventListener("unhandledrejection", (event) => showError(event.reason.message));
pollStatus();
