// The help dialog and the buttons' tooltips, built from the command table.

import { COMMAND_GROUPS, COMMANDS } from "./commands.js";
import { createElement, getElement } from "./dom.js";

const KEY_LABELS = {
  mod: navigator.platform.startsWith("Mac") ? "⌘" : "Ctrl",
  arrowleft: "←",
  arrowright: "→",
  arrowup: "↑",
  arrowdown: "↓",
  escape: "Esc",
};

const MOUSE_HELP = [
  ["Draw a box", "Drag"],
  ["Let SAM find the box", "Click"],
  ["Either, inside another box", "Shift"],
  ["Select a box, to move or resize it", "Click it"],
  ["See one class alone", "Point at it in the list"],
  ["Zoom", "Wheel"],
  ["Pan", "Space+drag", "Right drag"],
];

function formatShortcut({ keys: [shortcut], keyLabel }) {
  if (keyLabel) return keyLabel;
  const parts = shortcut === "+" ? [shortcut] : shortcut.split("+");
  return parts.map((part) => KEY_LABELS[part] ?? part[0].toUpperCase() + part.slice(1)).join("+");
}

function addSection(title, rows) {
  const items = rows.map(([text, ...shortcuts]) => {
    const keyElements = shortcuts.map((shortcut) => createElement("kbd", {}, shortcut));
    return createElement("li", {}, createElement("span", {}, text), keyElements);
  });
  const section = createElement(
    "section",
    {},
    createElement("h3", {}, title),
    createElement("ul", {}, items),
  );
  getElement("keys").append(section);
}

addSection("Mouse", MOUSE_HELP);
for (const [title, commands] of Object.entries(COMMAND_GROUPS)) {
  const rows = Object.values(commands).map((command) => [command.text, formatShortcut(command)]);
  addSection(title, rows);
}

for (const button of document.querySelectorAll("[data-command]")) {
  const command = COMMANDS[button.dataset.command];
  if (command.text) button.title = `${command.text} (${formatShortcut(command)})`;
}
