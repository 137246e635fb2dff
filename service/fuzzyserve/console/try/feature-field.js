// The form field of one input: a text input, a plot or a list, and annotations from the answer.

import { createBadge, createElement, createName, setChildren, setText } from "../common/dom.js";
import { formatValue, parseValue } from "../example/feature-values.js";
import { createCategoryPicker } from "./category-picker.js";
import { createMembershipPlot } from "./membership-plot.js";

const DIRECTION_BY_KEY = { ArrowUp: 1, ArrowDown: -1 };
const MAX_CONDITION_LENGTH = 160; // The answer has the whole rule.

let nextFieldId = 0;

function truncateText(text) {
  return text.length > MAX_CONDITION_LENGTH ? `${text.slice(0, MAX_CONDITION_LENGTH)}…` : text;
}

/** `onChange` is called with the new text. */
export function createFeatureField(feature, curves, onChange) {
  const inputId = `feature-${nextFieldId++}`;
  const labelId = `${inputId}-name`;
  const input = createElement("input", {
    id: inputId,
    placeholder: "missing",
    spellcheck: "false",
    autocapitalize: "off",
    "data-key": feature.name,
    input: feature.type !== "categorical" && handleInput,
  });
  const plot = feature.type === "continuous" && createMembershipPlot(feature, curves, setValue);
  const listbox =
    feature.type === "categorical" && createCategoryPicker(feature, input, handleInput);
  const badgeContainer = createElement("span");
  const fullText = createElement("p", { class: "full-text", "aria-hidden": "true" });
  const conditionText = createElement("p", { class: "condition" });
  const node = createElement(
    "div",
    { class: `field ${feature.type}`, role: "group", "aria-labelledby": labelId },
    createElement(
      "div",
      { class: "field-name" },
      createElement("label", { for: inputId, id: labelId }, createName(feature.name)),
      " ",
      feature.type === "policy" && createBadge("policy"),
      badgeContainer,
    ),
    createElement("div", { class: "field-control" }, input, listbox),
    fullText,
    plot && plot.node,
    conditionText,
  );

  const getValue = () => parseValue(feature, input.value);

  /** Repeats text that the input is too narrow for. */
  function renderFullText() {
    setText(fullText, input.scrollWidth > input.clientWidth + 1 ? input.value : "");
  }

  function renderValue() {
    if (plot) plot.renderValue(getValue());
    renderFullText();
  }

  function setValue(value) {
    input.value = formatValue(feature, value);
    handleInput();
  }

  function handleInput() {
    renderValue();
    onChange(input.value);
  }

  function handleKeyDown(event) {
    const direction = DIRECTION_BY_KEY[event.key];
    if (!direction) return;
    event.preventDefault();
    setValue(plot.stepValue(getValue(), direction));
  }

  function renderText(text) {
    input.value = text;
    renderValue();
  }

  function renderAnnotations({ conditions, failedConditions, novelFeatures, invalidFeature }) {
    const partNames = feature.parts ?? [feature.name];
    const condition = partNames.map((name) => conditions.get(name)).find(Boolean);
    const hasFailed = failedConditions.has(condition?.name);
    input.ariaInvalid = invalidFeature === feature.name;
    setChildren(badgeContainer, novelFeatures.has(feature.name) && createBadge("novel", "warning"));
    setChildren(
      conditionText,
      condition && [
        createElement("b", {}, hasFailed ? "Fails" : "Rule"),
        " ",
        createName(truncateText(condition.name)),
      ],
    );
    node.classList.toggle("failed", hasFailed);
    if (plot) plot.renderCondition(condition?.points);
  }

  if (plot) input.onkeydown = handleKeyDown;
  new ResizeObserver(renderFullText).observe(input);
  return { node, renderText, renderAnnotations };
}
