// Renders the header, the alerts, the bars above and below the image, and the placeholder that replaces it.

import { isDrawing } from "./crosshair.js";
import {
  createCommandButton,
  createElement,
  createSpinner,
  formatCount,
  formatNumber,
  formatPercent,
  getElement,
  renderChildren,
  setText,
} from "./dom.js";
import { getDraftEntries, getPendingClicks } from "./drafts.js";
import { hasOtherCandidates, isConfirming } from "./editing.js";
import { describeJob } from "./jobs.js";
import { getLabels, getSelectedBox } from "./labels.js";
import { outbox } from "./outbox.js";
import { addRenderer, IMAGE_STATE_NAMES, state } from "./state.js";
import { view } from "./viewport.js";

function describeActivity(status) {
  const { importing, loaded, learning, auto_labeling: autoLabeling, prepared, problems, job } = status;
  const [preparedCount, totalCount] = prepared;
  if (state.connectionError) return null;
  if (learning && !problems.length) return "Learning";
  if (importing) return `Copying the dataset: ${formatCount(importing, "image")} left`;
  if (problems.length && (!loaded || !preparedCount)) return null;
  if (!loaded) return "Loading the models. You can draw meanwhile";
  if (job) return describeJob(job);
  if (autoLabeling)
    return `Labelling: ${formatNumber(autoLabeling[0])} of ${formatNumber(autoLabeling[1])}`;
  if (preparedCount < totalCount)
    return `Preparing images: ${formatNumber(preparedCount)} of ${formatNumber(totalCount)}`;
  return null;
}

/** Return the text and the `data-state` of the save indicator. */
function describeSaveState() {
  if (!outbox.entries.length) return ["Saved", "confirmed"];
  return outbox.error || state.connectionError ? ["Not saved", "damaged"] : ["Saving", "new"];
}

function renderHeader() {
  const { status, screen } = state;
  document.title = `${status.name} · cascade-hqp teach`;
  setText(getElement("project"), status.name);
  for (const name of ["editor", "gallery"]) {
    getElement(name).hidden = screen !== name;
    getElement(`show-${name}`).ariaPressed = screen === name;
  }
  const activity = describeActivity(status);
  renderChildren(getElement("activity"), activity, () => activity && [createSpinner(), activity]);
  const [saveText, saveState] = describeSaveState();
  setText(getElement("saving"), saveText);
  getElement("saving").dataset.state = saveState;
}

function createAlert(message, button) {
  return createElement("div", { className: "alert" }, createElement("p", {}, message), button);
}

function createFailureAlert(message, unsavedCount) {
  if (!unsavedCount) return createAlert(message);
  const text = `${message} This browser keeps ${formatCount(unsavedCount, "unsaved edit")} until then.`;
  return createAlert(text, createCommandButton("discardEdits", "Discard unsaved edits"));
}

export function renderAlerts() {
  const failure = state.connectionError ?? outbox.error?.message;
  const unsavedCount = failure ? outbox.entries.length : 0;
  const problems = state.connectionError ? [] : state.status.problems;
  renderChildren(getElement("alerts"), [failure, unsavedCount, problems, state.errors], () => {
    const errors = state.errors.map((error) =>
      createAlert(error, createCommandButton("dismissErrors", "Dismiss")),
    );
    if (failure) errors.push(createFailureAlert(failure, unsavedCount));
    const errorStack = errors.length > 0 && createElement("div", { className: "errors" }, errors);
    return [...problems.map((problem) => createAlert(problem)), errorStack];
  });
}

function getHint({ boxes, suggestions, confirmed }) {
  const { image, status } = state;
  if (isDrawing()) return "Arrows move the corner. B finishes the box, and Esc cancels it.";
  if (state.areBoxesHidden) return "The boxes are hidden. H shows them.";
  if (getSelectedBox())
    return "Drag the box or its handles, or use Shift+arrows. A number key sets its class.";
  if (getPendingClicks(image.id).length) {
    return isConfirming()
      ? "Confirming as soon as SAM has answered."
      : "Waiting for SAM. You can go on meanwhile.";
  }
  if (hasOtherCandidates()) return "Not quite? W tries SAM's other boxes for that click.";
  if (state.hasCrosshair) return "Shift+arrows move the crosshair. B starts a box, and S asks SAM.";
  if (confirmed && suggestions.length)
    return "Missed objects? X rejects a suggestion, and Enter accepts the rest.";
  if (confirmed && Object.keys(image.label_issues).length)
    return "The detector disagrees. Correct the labels, or keep them with Enter.";
  if (confirmed) return "Changes here are learnt at once.";
  if (suggestions.length) return "Point at a wrong one and press X. Click or drag to add one.";
  if (status.trainable && !image.prepared && !status.problems.length)
    return "Suggestions are on their way. You can draw meanwhile.";
  return boxes.length
    ? "Box every object, then confirm."
    : "Drag a box around an object, or click the object.";
}

function getConfirmLabel({ boxes, suggestions, confirmed }) {
  if (isConfirming()) return "Confirming";
  if (confirmed)
    return suggestions.length ? `Add ${formatCount(suggestions.length, "box", "boxes")}` : "Keep and go on";
  const boxCount = boxes.length + suggestions.length + getDraftEntries(state.image.id).length;
  return boxCount ? `Confirm ${formatCount(boxCount, "box", "boxes")}` : "Confirm as empty";
}

function describeFrame({ video, seconds }) {
  const tenths = Math.round(10 * seconds);
  return `${video} at ${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

function renderTopBar(isImageShown) {
  const { image, galleryIds } = state;
  const splitSuffix = image?.split === "train" ? "" : `, ${image?.split}`;
  setText(getElement("image-name"), image?.frame ? describeFrame(image.frame) : (image?.name ?? ""));
  setText(getElement("image-state"), image ? IMAGE_STATE_NAMES[image.state] + splitSuffix : "");
  getElement("image-state").dataset.state = image?.state;
  const position = (galleryIds?.indexOf(image?.id) ?? -1) + 1;
  const orderButton = getElement("gallery-order");
  orderButton.hidden = !position;
  if (position)
    setText(
      orderButton,
      `${formatNumber(position)} of ${formatNumber(galleryIds.length)} from the gallery ×`,
    );
  setText(getElement("zoom"), isImageShown ? formatPercent(view.scale) : "");
}

function renderBars() {
  const isImageShown = !!state.image && !state.image.read_error;
  const labels = getLabels();
  const { boxes, suggestions } = labels;
  renderTopBar(isImageShown);
  setText(getElement("hint"), isImageShown ? getHint(labels) : "");
  getElement("confidence").value = 100 * state.confidence;
  setText(getElement("confidence-value"), formatPercent(state.confidence));
  renderChildren(getElement("legend"), [isImageShown, boxes.length, suggestions.length], () => {
    if (!isImageShown) return [];
    return [
      createElement("i"),
      `${formatNumber(boxes.length)} yours`,
      createElement("i", { className: "suggested" }),
      `${formatNumber(suggestions.length)} suggested`,
    ];
  });
  setText(getElement("confirm-text"), isImageShown ? getConfirmLabel(labels) : "Confirm");
}

/** Return the `{ title, text, actions }` that replace the image, or null. `actions` maps commands to labels. */
function getPlaceholder() {
  const { image, status } = state;
  const openGallery = { gallery: "Open the gallery" };
  if (image?.read_error) {
    const text = `${image.read_error} It is left out of learning and of the labels.`;
    return { title: "This image is damaged", text, actions: { skip: "Skip it" } };
  }
  if (image) return null;
  if (status.importing) {
    return {
      title: "Copying the dataset",
      text: "Its images appear in the gallery as they arrive.",
      actions: openGallery,
    };
  }
  const { new: unlabeled = 0, draft = 0, model = 0, confirmed = 0 } = status.states;
  if (unlabeled + draft + model)
    return { title: "There are more images to label", text: "", actions: { resume: "Go on" } };
  if (!confirmed) {
    return {
      title: "There is no image to label",
      text: "None of the project's images can be read.",
      actions: openGallery,
    };
  }
  const text = status.flagged_count
    ? `${formatCount(status.flagged_count, "image")} may have a wrong label.`
    : "The gallery shows labels that are probably wrong.";
  return { title: "Every image is confirmed", text, actions: { ...openGallery, finish: "Download" } };
}

function renderPlaceholder() {
  const content = state.isOpening ? null : getPlaceholder();
  const placeholder = getElement("placeholder");
  placeholder.hidden = !state.isOpening && !content;
  renderChildren(placeholder, content, () => {
    if (!content) return createSpinner();
    const buttons = Object.entries(content.actions).map(([command, label]) =>
      createCommandButton(command, label),
    );
    return [
      createElement("h2", {}, content.title),
      createElement("p", {}, content.text),
      createElement("div", {}, buttons),
    ];
  });
}

addRenderer(renderHeader, { runFirst: true });
addRenderer(renderAlerts, { runFirst: true });
addRenderer(renderBars);
addRenderer(renderPlaceholder);
