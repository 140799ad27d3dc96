// The project's classes. A box keeps its class id, and a merged class resolves to its merge target.

import { getJson, postJson, sendRequest } from "./api.js";
import { createElement } from "./dom.js";
import { recordStep } from "./history.js";
import { flushOutbox } from "./outbox.js";
import { state, updateState } from "./state.js";

const PALETTE = [
  "#ffd23f",
  "#3ee0f0",
  "#ff6fae",
  "#7dec6b",
  "#ff9445",
  "#b69bff",
  "#ff6b6b",
  "#6fb1ff",
  "#e9f5a3",
  "#f5f5f5",
];
const LIGHTNESSES = [0.74, 0.82, 0.9];
const GOLDEN_ANGLE = 137.508;

let classesById = new Map();

/** Fetch the server's status, and keep `state.currentClassId` valid. */
export async function refreshStatus() {
  const status = await getJson("status");
  if (status.revision < state.status?.revision) return;
  classesById = new Map(
    status.classes.map((entry, index) => [entry.id, { ...entry, color: getColor(index) }]),
  );
  const currentClass = getClass(state.currentClassId) ?? getActiveClasses()[0];
  updateState({ status, currentClassId: currentClass?.id ?? null, connectionError: null });
}

export const getActiveClasses = () =>
  [...classesById.values()].filter((entry) => entry.resolved_id === entry.id);

/** Return the active class that `classId` resolves to, or undefined if it was removed. */
export const getClass = (classId) => classesById.get(classesById.get(classId)?.resolved_id);

export function createSwatch({ color }) {
  return createElement("span", { className: "swatch", style: { "--color": color } });
}

/** Return the form in which the server compares class names. */
export function normalizeName(name) {
  return name
    .normalize("NFKC")
    .replace(/[\s\p{Cc}\u200b]+/gu, " ")
    .trim()
    .toLowerCase();
}

/** `previous` makes the server refuse to overwrite another tab's change. */
async function putClass(classId, previous, values) {
  await sendRequest("PUT", `classes/${classId}`, { body: { ...values, previous } });
  await refreshStatus();
}

/** Add a class and return its id. `nextEdit` is an earlier action that depends on the class. */
export async function addClass(name, nextEdit) {
  const knownClasses = classesById;
  const classId = await postJson("classes", { name });
  await refreshStatus();
  if (knownClasses.has(classId)) return classId;
  const active = { name: getClass(classId).name, merged_into: null, removed: false };
  const removed = { ...active, removed: true };
  async function undo() {
    await flushOutbox();
    await refreshStatus();
    if (getClass(classId)?.boxes) throw new Error(`The class “${active.name}” has boxes from another tab.`);
    await putClass(classId, active, removed);
  }
  recordStep({ undo, redo: () => putClass(classId, removed, active) }, nextEdit);
  return classId;
}

/** Apply `changes` to a class's `name`, `merged_into` or `removed`. */
export async function changeClass({ id, name, merged_into, removed }, changes) {
  const before = { name, merged_into, removed };
  await putClass(id, before, { ...before, ...changes });
  const after = { ...before, ...changes, name: classesById.get(id).name };
  recordStep({ undo: () => putClass(id, after, before), redo: () => putClass(id, before, after) });
}

function getColor(index) {
  const lightness = LIGHTNESSES[index % LIGHTNESSES.length];
  return PALETTE[index] ?? `oklch(${lightness} 0.15 ${(index * GOLDEN_ANGLE) % 360})`;
}
