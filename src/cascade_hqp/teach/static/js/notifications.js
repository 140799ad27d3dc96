// Messages to the user: a toast for information, and a persistent alert for an action that was not applied.

import { getElement } from "./dom.js";
import { state, updateState } from "./state.js";

const TOAST_DURATION_MS = 4000;
const MAX_ERROR_COUNT = 4;

let toastTimer;

export function showToast(message) {
  const toast = getElement("toast");
  toast.textContent = message;
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => {
    toast.hidden = true;
  }, TOAST_DURATION_MS);
}

export function showError(message) {
  const errors = [...state.errors.filter((other) => other !== message), message];
  updateState({ errors: errors.slice(-MAX_ERROR_COUNT) });
}

export const dismissErrors = () => updateState({ errors: [] });
