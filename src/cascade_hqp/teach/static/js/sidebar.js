// Renders the score and the list of classes.

import { openClassEditor } from "./class-editor.js";
import { createSwatch, getActiveClasses, getClass } from "./classes.js";
import {
  createElement,
  createSvgElement,
  formatCount,
  formatNumber,
  formatPercent,
  getElement,
  renderChildren,
  setText,
} from "./dom.js";
import { applyClass } from "./editing.js";
import { getSelectedBox } from "./labels.js";
import { addRenderer, canEdit, state, updateState } from "./state.js";

const MIN_IMAGES_FOR_STABLE_SCORE = 10;
const PLATEAU_GAIN = 0.01;
const SCORE_TOOLTIP =
  "Average precision at IoU 0.5. Each confirmed image is scored by a model that has not learnt from it.";

const classList = getElement("classes");
let scrolledClassId = null;

function getScoreAdvice({ scores, history, score_note: scoreNote }) {
  if (!scores)
    return scoreNote ?? "The score appears once two confirmed images with the same class are learnt.";
  const imageCount = scores.image_count;
  if (imageCount < MIN_IMAGES_FOR_STABLE_SCORE) return "A rough figure so far. Keep going.";
  const baseline = history.findLast(([count]) => count <= 0.7 * imageCount);
  if (!baseline) return `From ${formatCount(imageCount, "image")}, each scored without learning from it.`;
  const [baselineCount, baselineAp50] = baseline;
  const gain = scores.ap50 - baselineAp50;
  const period = `the last ${formatCount(imageCount - baselineCount, "image")}`;
  if (gain < PLATEAU_GAIN) return `No gain over ${period}. If the suggestions look right, you can finish.`;
  return `Up ${formatCount(Math.round(100 * gain), "point")} over ${period}. More will help.`;
}

function createSparkline(history) {
  const firstCount = history[0][0];
  const lastCount = history.at(-1)[0];
  const points = history.map(([count, ap50]) => [
    (120 * (count - firstCount)) / (lastCount - firstCount),
    46 - 44 * ap50,
  ]);
  const [lastX, lastY] = points.at(-1);
  return createSvgElement(
    "svg",
    { viewBox: "0 0 124 48", role: "img", "aria-label": "The score as images were confirmed" },
    ...[2, 46].map((y) => createSvgElement("line", { x1: 0, x2: 124, y1: y, y2: y })),
    createSvgElement("polyline", { points: points.join(" ") }),
    createSvgElement("circle", { cx: lastX, cy: lastY, r: 3 }),
  );
}

function createProgressMeter({ states, image_count: imageCount }) {
  const segments = ["confirmed", "model"].map((name) => {
    const style = { width: `${(100 * (states[name] ?? 0)) / imageCount}%` };
    return createElement("i", { style, attributes: { "data-state": name } });
  });
  return createElement("div", { className: "meter" }, segments);
}

function renderScore() {
  const { scores, history, states, image_count: imageCount } = state.status;
  const advice = getScoreAdvice(state.status);
  renderChildren(getElement("score"), [scores, history, states, advice], () => {
    const value = createElement("strong", {}, scores ? formatPercent(scores.ap50) : "–");
    const figure = createElement("div", {}, createElement("p", {}, "Cross-validated AP50"), value);
    const sparkline = scores && history.length > 1 && createSparkline(history);
    let totals = `${formatNumber(states.confirmed ?? 0)} of ${formatNumber(imageCount)} confirmed`;
    if (states.model) totals += `, ${formatNumber(states.model)} model-labelled`;
    return [
      createElement("div", { className: "figure", title: SCORE_TOOLTIP }, figure, sparkline),
      createElement("p", {}, advice),
      createProgressMeter(state.status),
      createElement("p", { id: "totals" }, totals),
    ];
  });
}

function createClassScore(classId) {
  const ap50 = state.status.scores?.classes[classId] ?? null;
  if (ap50 === null) return createElement("span", { className: "ap" }, "–");
  const bar = createElement("i", { style: { width: formatPercent(ap50) } });
  return createElement(
    "span",
    { className: "ap" },
    formatPercent(ap50),
    createElement("span", { className: "meter" }, bar),
  );
}

function createClassRow(entry, index, isCurrent) {
  const chooseButton = createElement(
    "button",
    {
      className: "choose",
      title: entry.name,
      onclick: () => applyClass(entry.id),
      attributes: { "data-focus-key": `choose-${entry.id}` },
    },
    createElement("kbd", {}, index < 10 && String((index + 1) % 10)),
    createSwatch(entry),
    createElement("span", { className: "name" }, entry.name),
    createElement("span", { className: "count" }, formatNumber(entry.boxes)),
    createClassScore(entry.id),
  );
  const editButton = createElement(
    "button",
    {
      className: "icon",
      title: "Rename, merge or remove",
      ariaLabel: `Change ${entry.name}`,
      onclick: () => openClassEditor(entry),
      attributes: { "data-focus-key": `edit-${entry.id}` },
    },
    createSvgElement(
      "svg",
      { viewBox: "0 0 24 24" },
      createSvgElement("path", { d: "M5 19l1-4L16 5l3 3L9 18z" }),
    ),
  );
  const properties = {
    className: isCurrent ? "current" : "",
    style: { "--color": entry.color },
    attributes: { "data-id": entry.id },
  };
  return createElement("li", properties, chooseButton, editButton);
}

let isListPressed = false; // Rebuilding a button between pointerdown and pointerup would lose the click.

function renderClasses() {
  if (isListPressed) return;
  const box = canEdit() && getSelectedBox();
  const currentId = box ? getClass(box.category).id : state.currentClassId;
  const classes = getActiveClasses();
  setText(getElement("classes-title"), box ? "This box" : "Classes");
  renderChildren(classList, [classes, state.status.scores, currentId], () => {
    if (!classes.length)
      return createElement("p", {}, "None yet. Draw a box, and you are asked for its name.");
    return classes.map((entry, index) => createClassRow(entry, index, entry.id === currentId));
  });
  if (scrolledClassId !== currentId)
    classList.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  scrolledClassId = currentId;
}

classList.addEventListener("pointerdown", () => {
  isListPressed = true;
});
for (const type of ["pointerup", "pointerleave"]) {
  classList.addEventListener(type, () => {
    isListPressed = false;
  });
}
classList.addEventListener("pointermove", ({ target }) => {
  const row = target.closest("li");
  updateState({ isolatedClassId: row ? Number(row.dataset.id) : null });
});
classList.addEventListener("pointerleave", () => updateState({ isolatedClassId: null }));
addRenderer(renderScore);
addRenderer(renderClasses);
