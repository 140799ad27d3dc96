// Keeps a visible suggestion on screen when the model is retrained, until an edit contradicts it.

import { createId, isDuplicate } from "./edits.js";
import { computeContainment, computeIou } from "./geometry.js";

const REJECTED_IOU = 0.6; // As in data/formats/project.py.
const NESTED_CONTAINMENT = 0.8;

function isNested(first, second) {
  return (
    first.category === second.category && computeContainment(first.xyxy, second.xyxy) > NESTED_CONTAINMENT
  );
}

/** The stored labels of a model-labelled image are shown at any `confidence`. */
export function passesThreshold(suggestion, confidence) {
  return suggestion.isStoredLabel || suggestion.score >= confidence;
}

/** Return the suggestions of the server's view `image`, with ids that are unique in this page. */
export function readSuggestions(image) {
  const storedIds = new Set(image.model_label_ids);
  return image.suggestions.map((box) => ({ ...box, id: createId(), isStoredLabel: storedIds.has(box.id) }));
}

function findSuccessor(suggestion, candidates) {
  const computeOverlap = (other) => computeIou(suggestion.xyxy, other.xyxy);
  const duplicates = [...candidates].filter((other) => isDuplicate(suggestion, other));
  return duplicates.sort((a, b) => computeOverlap(b) - computeOverlap(a))[0];
}

/**
 * Merge the server's `latest` suggestions with the `previous` ones, of which `visible` are on screen.
 *
 * A visible suggestion keeps its id, and is replaced only by one on the same object that passes `confidence`.
 * Without one it is marked `isRetained`, and suppresses new suggestions that are nested with it.
 * The selected suggestion never changes.
 */
export function mergeSuggestions({ previous, visible, latest, confidence, selectedId }) {
  const unmatched = new Set(latest);
  const kept = visible.map((suggestion) => {
    const successor = findSuccessor(suggestion, unmatched);
    unmatched.delete(successor);
    if (!successor || !passesThreshold(successor, confidence)) return { ...suggestion, isRetained: true };
    return suggestion.id === selectedId ? suggestion : { ...successor, id: suggestion.id };
  });
  const retained = kept.filter((suggestion) => suggestion.isRetained);
  const added = [...unmatched].filter(
    (suggestion) => !retained.some((other) => isDuplicate(suggestion, other) || isNested(suggestion, other)),
  );
  const merged = [...kept, ...added];
  // Those that an edit hides stay in the list, so that an undo shows them again.
  const hidden = previous
    .filter((suggestion) => passesThreshold(suggestion, confidence) && !visible.includes(suggestion))
    .filter(
      (suggestion) =>
        !merged.some((other) => passesThreshold(other, confidence) && isDuplicate(suggestion, other)),
    )
    .map((suggestion) => ({ ...suggestion, isRetained: true }));
  return [...merged, ...hidden];
}

/** Whether the user has boxed or rejected the object of `suggestion`. */
export function isContradicted(suggestion, boxes, rejectedBoxes) {
  if (rejectedBoxes.some((box) => computeIou(suggestion.xyxy, box.xyxy) > REJECTED_IOU)) return true;
  return boxes.some(
    (box) => isDuplicate(suggestion, box) || (suggestion.isRetained && isNested(suggestion, box)),
  );
}
