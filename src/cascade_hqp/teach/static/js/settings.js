// Keeps the confidence slider and the current class across reloads and restarts, for each project.

import { getClass } from "./classes.js";
import { addRenderer, state, updateState } from "./state.js";
import { readItem, writeItem } from "./storage.js";

export function restoreSettings(projectId) {
  const key = `teach-settings ${projectId}`;
  const stored = readItem(key);
  updateState({
    confidence: stored?.confidence ?? state.confidence,
    currentClassId: getClass(stored?.currentClassId)?.id ?? state.currentClassId,
  });
  let written = {};
  addRenderer(() => {
    const { confidence, currentClassId } = state;
    if (confidence === written.confidence && currentClassId === written.currentClassId) return;
    written = { confidence, currentClassId };
    writeItem(key, written);
  });
}
