// The dialog that finds a class by name, or adds it.

import { addClass, createSwatch, getActiveClasses, normalizeName } from "./classes.js";
import { createElement, getElement } from "./dom.js";
import { lockConfirm } from "./navigation.js";

const dialog = getElement("picker");
const nameInput = getElement("picker-text");
let options = [];
let highlightedIndex = 0;
let request = null; // `{ resolve, nextEdit }` while the dialog is open.

export const isPickerOpen = () => dialog.open;

/** Resolve to the id of the class that the user chooses, or to null if they cancel. */
export function askForClass(title) {
  const choice = preparePicker(title);
  dialog.showModal();
  return choice;
}

/** Like `askForClass`, for the draft `edit`. The dialog is not modal, so further clicks still add boxes. */
export function askForFirstClass(edit) {
  const choice = preparePicker("What is this object called?", edit);
  dialog.show();
  return choice;
}

function preparePicker(title, nextEdit) {
  closePicker(null);
  getElement("picker-title").textContent = title;
  getElement("picker-error").textContent = "";
  nameInput.value = "";
  filterOptions();
  const { promise, resolve } = Promise.withResolvers();
  request = { resolve, nextEdit };
  return promise;
}

function closePicker(classId) {
  request?.resolve(classId);
  request = null;
  dialog.close();
}

function filterOptions() {
  const query = normalizeName(nameInput.value);
  const isExactMatch = (entry) => normalizeName(entry.name) === query;
  const getRank = (entry) => (isExactMatch(entry) ? -1 : normalizeName(entry.name).indexOf(query));
  options = getActiveClasses().filter((entry) => normalizeName(entry.name).includes(query));
  options.sort((a, b) => getRank(a) - getRank(b));
  if (query && !options.some(isExactMatch)) options.push({ name: nameInput.value.trim() });
  highlightOption(0);
}

function createOption(option, index) {
  const exists = "id" in option;
  const attributes = { role: "option", "aria-selected": index === highlightedIndex };
  const label = createElement("span", { className: "name" }, exists ? option.name : `Add “${option.name}”`);
  return createElement(
    "li",
    { onclick: () => chooseOption(option), attributes },
    exists && createSwatch(option),
    label,
  );
}

function highlightOption(index) {
  highlightedIndex = index;
  const rows = options.map(createOption);
  getElement("picker-options").replaceChildren(...rows);
  rows[index]?.scrollIntoView({ block: "nearest" });
}

async function chooseOption(option) {
  if (dialog.ariaBusy === "true") return;
  dialog.ariaBusy = "true";
  try {
    const classId = option.id ?? (await addClass(option.name, request.nextEdit));
    closePicker(classId);
    lockConfirm();
  } catch (error) {
    getElement("picker-error").textContent = error.message;
  } finally {
    dialog.ariaBusy = "false";
  }
}

nameInput.addEventListener("input", filterOptions);
nameInput.addEventListener("keydown", (event) => {
  const offset = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
  if (offset === undefined || event.isComposing) return;
  event.preventDefault();
  if (!options.length) return;
  if (offset) highlightOption((highlightedIndex + offset + options.length) % options.length);
  else chooseOption(options[highlightedIndex]);
});
addEventListener(
  "keydown",
  (event) => {
    if (event.key !== "Escape" || event.isComposing || !dialog.open) return;
    event.preventDefault();
    closePicker(null);
  },
  { capture: true },
);
dialog.addEventListener("close", () => {
  if (!dialog.open) closePicker(null);
});
