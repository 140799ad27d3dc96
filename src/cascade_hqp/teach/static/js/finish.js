// The dialog that labels the remaining images and downloads the results.

import { buildUrl, postJson, sendRequest } from "./api.js";
import {
  createElement,
  formatCount,
  formatNumber,
  formatPercent,
  getElement,
  setEnabled,
  setText,
} from "./dom.js";
import { bindAction } from "./finish-actions.js";
import { renderJobs } from "./jobs.js";
import { addRenderer, state, updateState } from "./state.js";

const dialog = getElement("finish");
const labelButton = getElement("label-remaining");
const modelLabelsCheckbox = getElement("include-model-labels");
const downloadButtons = document.querySelectorAll("[data-download]");

export function openFinishDialog() {
  getElement("finish-error").textContent = "";
  dialog.showModal();
  updateState();
}

function toggleLabeling() {
  if (state.status.auto_labeling) return sendRequest("DELETE", "auto-labeling");
  return postJson("auto-labeling", { confidence: state.confidence });
}

async function downloadArchive(kind) {
  const key = await postJson("downloads", { kind, include_model_labels: modelLabelsCheckbox.checked });
  createElement("a", { href: buildUrl(`downloads/${key}`), download: "" }).click();
}

function describeRemaining(remainingCount) {
  const { auto_labeling: autoLabeling, trainable } = state.status;
  if (autoLabeling)
    return `${formatNumber(autoLabeling[0])} of ${formatNumber(autoLabeling[1])} are done. You can close this and go on.`;
  if (!trainable) return "First confirm an image with at least one box.";
  if (!remainingCount) return "Every image is confirmed.";
  const threshold = formatPercent(state.confidence);
  return `They get the suggestions from ${threshold} confidence up, marked as model-labelled. Your own boxes stay as they are.`;
}

function describeLabelingResult(status) {
  const { auto_labeling: autoLabeling, last_auto_labeling: result, model_empty_count: emptyCount } = status;
  if (autoLabeling) return "";
  const sentences = result
    ? [`Done: the model has processed ${formatCount(result.image_count, "image")}.`]
    : [];
  if (emptyCount) {
    sentences.push(
      `It found no box in ${formatCount(emptyCount, "image")}, which downloads omit until you confirm them.`,
    );
    sentences.push("The gallery lists them under “No boxes”.");
  }
  return sentences.join(" ");
}

function renderLabeling() {
  const { states, auto_labeling: autoLabeling, trainable } = state.status;
  const { new: unlabeled = 0, draft = 0, model = 0 } = states;
  const remainingCount = unlabeled + draft + model;
  setText(getElement("remaining-text"), describeRemaining(remainingCount));
  setText(getElement("labeling-result"), describeLabelingResult(state.status));
  setText(labelButton, autoLabeling ? "Stop" : `Label ${formatCount(remainingCount, "image")}`);
  setEnabled(labelButton, !state.isActionRunning && (autoLabeling || (trainable && remainingCount)));
  const [value, max] = autoLabeling ?? [0, 1];
  Object.assign(getElement("labeling-progress"), { hidden: !autoLabeling, max, value });
}

function renderDownloads() {
  const {
    states,
    trainable,
    name,
    model_saved: isModelSaved,
    model_directory: modelDirectory,
    model_empty_count: emptyCount,
  } = state.status;
  const confirmedCount = states.confirmed ?? 0;
  const availableModelCount = (states.model ?? 0) - emptyCount;
  const modelCount = modelLabelsCheckbox.checked ? availableModelCount : 0;
  modelLabelsCheckbox.closest("label").hidden = !availableModelCount;
  const labelsText = modelCount
    ? `${formatNumber(confirmedCount)} confirmed and ${formatCount(modelCount, "model-labelled image")}, as a zip file that marks the model's boxes.`
    : `${formatCount(confirmedCount, "confirmed image")}, as a zip file.`;
  setText(getElement("labels-text"), labelsText);
  const modelLocation = isModelSaved ? ` It is also in ${name}/${modelDirectory}.` : "";
  setText(
    getElement("model-text"),
    `A Transformers checkpoint, fitted to the confirmed images, which makes the suggestions.${modelLocation}`,
  );
  for (const button of downloadButtons) {
    const hasContent = button.dataset.download === "model" ? trainable : confirmedCount + modelCount > 0;
    setEnabled(button, !state.isActionRunning && hasContent);
  }
}

bindAction(labelButton, toggleLabeling);
for (const button of downloadButtons) bindAction(button, () => downloadArchive(button.dataset.download));
modelLabelsCheckbox.addEventListener("change", () => updateState());

addRenderer(() => {
  if (!dialog.open) return;
  renderLabeling();
  renderJobs();
  renderDownloads();
});
