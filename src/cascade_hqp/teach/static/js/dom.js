// DOM construction and text formatting. Text is only inserted as text nodes, so names cannot become markup.

export const getElement = (id) => document.getElementById(id);

/** Create an element. `style` and `attributes` are maps. Falsy children, except 0, are omitted. */
export function createElement(tag, { style = {}, attributes = {}, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const createSpinner = () => createElement("span", { className: "spinner" });

export function createCommandButton(command, label) {
  return createElement(
    "button",
    { attributes: { "data-command": command, "data-focus-key": command } },
    label,
  );
}

const renderedInputs = new WeakMap();

/**
 * Replace the children of `parent` with `buildChildren()`, unless `inputs` is unchanged as JSON.
 * Keyboard focus moves to the new element with the same `data-focus-key`.
 */
export function renderChildren(parent, inputs, buildChildren) {
  const serializedInputs = JSON.stringify(inputs);
  if (renderedInputs.get(parent) === serializedInputs) return;
  renderedInputs.set(parent, serializedInputs);
  const focused = document.activeElement;
  const focusKey = parent.contains(focused) && focused.dataset.focusKey;
  parent.replaceChildren(...[buildChildren()].flat().filter(Boolean));
  if (focusKey) parent.querySelector(`[data-focus-key="${CSS.escape(focusKey)}"]`)?.focus();
}

export const setText = (element, text) => renderChildren(element, text, () => text);

/** Use `aria-disabled`, because the `disabled` attribute takes the keyboard focus from `button`. */
export function setEnabled(button, isEnabled) {
  button.ariaDisabled = String(!isEnabled);
}

export const joinClassNames = (...names) => names.filter(Boolean).join(" ");
export const formatNumber = (value) => value.toLocaleString("en");
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}
