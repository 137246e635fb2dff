// Turns a text input into a combobox of a feature's categories.

import { createElement, createName, setChildren } from "../common/dom.js";
import { formatInteger } from "../common/format.js";
import { formatValue } from "../example/feature-values.js";

const MAX_OPTIONS = 50;
const STEP_BY_KEY = { ArrowDown: 1, ArrowUp: -1 };

/**
 * `onCommit` is called when the input's text is a value to send. Text that is only the start of
 * some categories is not, until the user picks one of them or insists on the text itself.
 */
export function createCategoryPicker(feature, input, onCommit) {
  const categoryTexts = feature.categories.map((category) => formatValue(feature, category));
  const listbox = createElement("ul", {
    id: `${input.id}-options`,
    class: "options",
    role: "listbox",
    tabindex: -1,
    "aria-label": `Categories of ${feature.name}`,
    hidden: true,
    mousedown: (event) => event.preventDefault(), // Keeps the focus in the input.
  });
  let options = []; // Each has a `text`, and a `label` unless it is a category.
  let activeIndex = -1;
  let isPending = false;

  /** Returns the categories that contain `text`, with the closest matches first. */
  function searchCategories(text) {
    const searchText = text.trim().toLowerCase();
    function getRank(category) {
      const spelling = category.toLowerCase();
      return [
        category === text,
        spelling === searchText,
        spelling.startsWith(searchText),
        true,
      ].indexOf(true);
    }
    return categoryTexts
      .filter((category) => category.toLowerCase().includes(searchText))
      .sort((left, right) => getRank(left) - getRank(right));
  }

  function createOption({ text, label }, index) {
    const attributes = {
      id: `${listbox.id}-${index}`,
      role: "option",
      class: label && "muted",
      click: () => commitText(text),
    };
    return createElement("li", attributes, createName(label ?? text));
  }

  function setActiveIndex(index) {
    activeIndex = index;
    for (const [optionIndex, node] of [...listbox.children].entries()) {
      node.ariaSelected = optionIndex === index;
    }
    const activeNode = listbox.children[index];
    if (activeNode) input.setAttribute("aria-activedescendant", activeNode.id);
    else input.removeAttribute("aria-activedescendant");
    activeNode?.scrollIntoView({ block: "nearest" });
  }

  function showOptions(newOptions, index, hint) {
    options = newOptions;
    const hintAttributes = { class: "hint", role: "option", "aria-disabled": "true" };
    setChildren(
      listbox,
      options.map(createOption),
      hint && createElement("li", hintAttributes, hint),
    );
    listbox.hidden = !options.length;
    input.ariaExpanded = !listbox.hidden;
    setActiveIndex(index);
  }

  const closeList = () => showOptions([], -1);

  /** Lists the page of categories that contains the current one. */
  function openList() {
    const index = categoryTexts.indexOf(input.value);
    const offset = Math.max(
      0,
      Math.min(index - MAX_OPTIONS / 2, categoryTexts.length - MAX_OPTIONS),
    );
    const texts = categoryTexts.slice(offset, offset + MAX_OPTIONS);
    const hint =
      feature.count > texts.length && `${formatInteger(feature.count)} in all; type to search`;
    showOptions(
      texts.map((text) => ({ text })),
      index < 0 ? -1 : index - offset,
      hint,
    );
  }

  function commitText(text) {
    input.value = text;
    isPending = false;
    closeList();
    onCommit();
  }

  function handleInput() {
    const text = input.value;
    const matches = text.trim() ? searchCategories(text) : [];
    isPending = matches.length > 0 && matches[0] !== text;
    const matchOptions = matches.slice(0, MAX_OPTIONS).map((match) => ({ text: match }));
    if (isPending) showOptions([...matchOptions, { text, label: `Send “${text}” as typed` }], 0);
    else if (matches.length > 1) showOptions(matchOptions, 0);
    else closeList();
    if (!isPending) onCommit();
  }

  function handleKeyDown(event) {
    const step = STEP_BY_KEY[event.key];
    if (step && listbox.hidden) openList();
    else if (step) setActiveIndex(Math.max(0, Math.min(activeIndex + step, options.length - 1)));
    else if (event.key === "Enter" && activeIndex >= 0) commitText(options[activeIndex].text);
    else if (event.key === "Escape" && isPending) commitText(input.value);
    else if (event.key === "Escape") closeList();
    else return;
    event.preventDefault();
  }

  Object.assign(input, { role: "combobox", ariaAutoComplete: "list", ariaExpanded: false });
  input.setAttribute("aria-controls", listbox.id);
  input.oninput = handleInput;
  input.onkeydown = handleKeyDown;
  input.onclick = () => listbox.hidden && openList();
  input.onblur = () => (isPending ? commitText(options[activeIndex].text) : closeList());
  return listbox;
}
