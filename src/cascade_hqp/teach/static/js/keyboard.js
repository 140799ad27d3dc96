// Dispatches key presses to commands, on any keyboard layout.

import { COMMANDS, isCommandEnabled } from "./commands.js";
import { commitSteps } from "./crosshair.js";

const DIRECTIONS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const US_PUNCTUATION = { BracketLeft: "[", BracketRight: "]", Minus: "-", Equal: "=" };

let repeatCount = 0;

/** Return the character of the physical key on a US layout, where the user's layout has no usable one. */
function getFallbackKey({ key, code, shiftKey }) {
  if (/^[a-z]$/i.test(key)) return undefined;
  if (code.startsWith("Key")) return /^[ -~]$/.test(key) ? undefined : code.at(-1).toLowerCase();
  if (shiftKey) return code === "Slash" ? "?" : undefined;
  return code.startsWith("Digit") ? code.at(-1) : US_PUNCTUATION[code];
}

/** Return the names under which `keys` in the command table may list `key` with the modifiers of `event`. */
function getShortcutNames(key, event) {
  // Many layouts need AltGr for brackets, which Windows reports as Ctrl and Alt.
  const hasModifier = event.metaKey || (event.ctrlKey && !event.altKey);
  const isArrow = key in DIRECTIONS;
  if (isArrow && event.altKey) return []; // The browser's history shortcuts.
  const hasShift = event.shiftKey && (hasModifier || isArrow);
  const prefix = (hasModifier ? "mod+" : "") + (hasShift ? "shift+" : "");
  return isArrow ? [`${prefix}arrows`, prefix + key] : [prefix + key];
}

/** Whether a dialog or the focused control handles the key itself. */
function isHandledNatively({ target, key }) {
  if (document.querySelector("dialog[open]") || target.matches("input[type=search], select")) return true;
  if (target.matches("input")) return key.startsWith("Arrow");
  return target.matches("button") && ["Enter", " "].includes(key);
}

function findCommand(key, event) {
  const names = getShortcutNames(key, event);
  return Object.values(COMMANDS).find(
    (command) => command.keys?.some((name) => names.includes(name)) && isCommandEnabled(command),
  );
}

addEventListener("keydown", (event) => {
  repeatCount = event.repeat ? repeatCount + 1 : 0;
  if (event.defaultPrevented || !event.key || isHandledNatively(event)) return;
  const typedKey = event.key.toLowerCase();
  if (!(typedKey in DIRECTIONS)) commitSteps();
  for (const key of [typedKey, getFallbackKey(event)]) {
    const command = key && findCommand(key, event);
    if (!command) continue;
    event.preventDefault();
    if (!event.repeat || command.repeats) command.run({ key, direction: DIRECTIONS[key], repeatCount });
    return;
  }
});
