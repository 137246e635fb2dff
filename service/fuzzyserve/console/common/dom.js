// DOM construction. Strings become text nodes, so model data is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const markupByNode = new WeakMap();

export const getById = (id) => document.getElementById(id);

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      node.addEventListener(name, value);
    } else if (name === "style") {
      for (const declaration of Object.entries(value)) node.style.setProperty(...declaration);
    } else if (value !== false && value !== undefined) {
      node.setAttribute(name, value);
    }
  }
}

function appendChildren(node, children) {
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) node.append(child);
  }
}

/** Functions in `attributes` become event listeners. Falsy `children`, except 0, are skipped. */
export function createElement(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  setAttributes(node, attributes);
  appendChildren(node, children);
  return node;
}

export function createSvgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS(SVG_NAMESPACE, tag);
  setAttributes(node, attributes);
  appendChildren(node, children);
  return node;
}

export function createButton(text, onClick, attributes = {}) {
  return createElement("button", { type: "button", click: onClick, ...attributes }, text);
}

/** Isolates a user's text, so that its writing direction cannot reorder the text around it. */
export const createName = (text) => createElement("bdi", {}, text);

export const createHint = (...children) => createElement("p", { class: "hint" }, children);

/** `variant` is "warning" or "error". */
export function createCallout(variant, ...children) {
  return createElement("p", { class: `callout ${variant}` }, children);
}

export function createSection(heading, ...children) {
  return createElement("section", {}, createElement("h2", {}, heading), children);
}

/** Places each list of nodes in a column, or one below the other on a narrow screen. */
export function createColumns(...columns) {
  const stacks = columns.map((nodes) => createElement("div", { class: "stack" }, nodes));
  return createElement("div", { class: "columns spacious" }, stacks);
}

/** `entries` has [term, description] pairs. */
export function createDescriptionList(entries, className) {
  const items = entries.map(([term, description]) =>
    createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, description)),
  );
  return createElement("dl", { class: className }, items);
}

/** Returns a label that contains `control`: after a checkbox, and above any other control. */
export function createLabel(text, control) {
  if (["checkbox", "radio"].includes(control.type)) {
    return createElement("label", { class: "choice" }, control, text);
  }
  return createElement("label", { class: "stacked" }, text, control);
}

export function createCheckbox(isChecked = false) {
  return createElement("input", { type: "checkbox", checked: isChecked });
}

/** `options` has [value, text] pairs. Unchanged options are kept, so that an open list stays. */
export function setOptions(select, options, selectedValue) {
  const current = [...select.options].map(({ value, textContent }) => [value, textContent]);
  if (JSON.stringify(current) !== JSON.stringify(options)) {
    select.replaceChildren();
    for (const [value, text] of options) select.add(new Option(text, value));
  }
  select.value = selectedValue;
}

// Assigning the same text would clear a selection and repeat a screen reader's announcement.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** `variant` is "success", "warning" or "error"; without it the badge is neutral. */
export function createBadge(text, variant) {
  return createElement("span", { class: variant ? `badge ${variant}` : "badge" }, text);
}

export function createEmptyState(...children) {
  return createElement("p", { class: "card empty-state" }, ...children);
}

export function createTable(headings, rows, className = "card") {
  const createCell = (content, columnIndex) =>
    createElement("td", { "data-heading": headings[columnIndex] }, content);
  const headerCells = headings.map((heading) => createElement("th", { scope: "col" }, heading));
  const bodyRows = rows.map((row) => createElement("tr", {}, row.map(createCell)));
  return createElement(
    "table",
    { class: `data-table ${className}` },
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, bodyRows),
  );
}

/** Replaces the children of `node`, and restores focus to the element with the same `data-key`. */
export function setChildren(node, ...children) {
  const focusedKey = node.contains(document.activeElement) && document.activeElement.dataset.key;
  markupByNode.delete(node);
  node.replaceChildren();
  appendChildren(node, children);
  if (!focusedKey) return;
  node.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus({ preventScroll: true });
}

/**
 * Like `setChildren`, but keeps equal content with its selection and its expanded lists. It also
 * keeps the old event listeners, so those must depend only on what the content shows.
 */
export function updateChildren(node, ...children) {
  const content = createElement("div", {}, children);
  const markup = content.innerHTML;
  if (markupByNode.get(node) === markup) return;
  setChildren(node, [...content.childNodes]);
  markupByNode.set(node, markup);
}
