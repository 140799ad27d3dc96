// The dialog that renames, merges or removes a class.

import { changeClass, getActiveClasses } from "./classes.js";
import { formatCount, getElement } from "./dom.js";
import { lockConfirm } from "./navigation.js";
import { showToast } from "./notifications.js";
import { updateState } from "./state.js";

const dialog = getElement("class-editor");
const nameInput = getElement("class-name");
const targetSelect = getElement("merge-target");
let editedClass = null;

export function openClassEditor(entry) {
  editedClass = entry;
  updateState({ isolatedClassId: null });
  const otherClasses = getActiveClasses().filter(({ id }) => id !== entry.id);
  const options = otherClasses.map(({ id, name }) => new Option(name, id));
  nameInput.value = entry.name;
  targetSelect.replaceChildren(new Option("Choose a class", ""), ...options);
  getElement("merge").hidden = !options.length;
  const boxCount = formatCount(entry.boxes, "box", "boxes");
  getElement("remove-class").textContent = entry.boxes ? `Remove, with its ${boxCount}` : "Remove";
  getElement("class-error").textContent = "";
  dialog.showModal();
  nameInput.select();
}

async function submitChanges(event, changes, successMessage) {
  event.preventDefault();
  if (dialog.ariaBusy === "true") return;
  dialog.ariaBusy = "true";
  try {
    await changeClass(editedClass, changes);
    dialog.close();
    document.activeElement.blur();
    lockConfirm();
    if (successMessage) showToast(`${successMessage} Undo brings “${editedClass.name}” back.`);
  } catch (error) {
    getElement("class-error").textContent = error.message;
  } finally {
    dialog.ariaBusy = "false";
  }
}

getElement("rename").addEventListener("submit", (event) => submitChanges(event, { name: nameInput.value }));
getElement("merge").addEventListener("submit", (event) => {
  submitChanges(event, { merged_into: Number(targetSelect.value) }, "Merged.");
});
getElement("remove-class").addEventListener("click", (event) =>
  submitChanges(event, { removed: true }, "Removed."),
);
