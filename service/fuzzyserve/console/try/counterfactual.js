// The smallest change to the example that gives another decision or class.

import { createButton, createElement, createHint, createName } from "../common/dom.js";
import { formatClass } from "../common/format.js";
import { formatValue } from "../example/feature-values.js";

function createChangeItem(example, [name, value]) {
  const field = example.fields.find((item) => item.name === name);
  return createElement(
    "li",
    {},
    createName(name),
    " from ",
    createName(example.getText(field).trim() || "missing"),
    " to ",
    createElement("strong", {}, createName(formatValue(field, value))),
  );
}

function describeCounterfactual(example, counterfactual, onApply) {
  if (!counterfactual) {
    const text = "No way was found to get another answer by changing up to three features.";
    return createElement("p", {}, text);
  }
  const { changes, decision, class: classValue } = counterfactual;
  const entries = Object.entries(changes);
  return [
    createElement(
      "p",
      {},
      `The nearest other ${decision === null ? "class" : "decision"} is `,
      createElement("strong", {}, createName(formatClass(decision ?? classValue))),
      ". It takes changing:",
    ),
    createElement(
      "ul",
      { class: "changes" },
      entries.map((entry) => createChangeItem(example, entry)),
    ),
    createButton("Apply to the example", () => onApply(new Map(entries)), { "data-key": "apply" }),
    createHint("This is the smallest such change. It describes the model, not cause and effect."),
  ];
}

/** `prediction` has a `counterfactual` only if the section is open. */
export function createCounterfactualSection(example, prediction, { onToggle, onApply }) {
  const isOpen = "counterfactual" in prediction;
  const label = `What would change the ${prediction.decided_by ? "decision" : "class"}?`;
  const attributes = {
    class: "disclosure",
    "aria-expanded": String(isOpen),
    "data-key": "counterfactual",
  };
  return createElement(
    "section",
    { id: "counterfactual" },
    createButton(label, () => onToggle(!isOpen), attributes),
    isOpen && describeCounterfactual(example, prediction.counterfactual, onApply),
  );
}
