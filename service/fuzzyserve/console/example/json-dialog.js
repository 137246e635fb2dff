// Copies or pastes the example as the body of a request to /classify.

import { openFormDialog } from "../common/dialog.js";
import { createElement, createLabel } from "../common/dom.js";
import { parseJson } from "../common/json.js";

/** Converts the `features` of a request into a map from input name to value. */
function mapFeatureValues(values, inputNames) {
  if (!values || typeof values !== "object") {
    throw new Error(
      'It must look like {"features": {"name": value, ...}} or {"features": [value, ...]}.',
    );
  }
  if (!Array.isArray(values)) return new Map(Object.entries(values));
  if (values.length !== inputNames.length) {
    throw new Error(`It has ${values.length} values, but the model takes ${inputNames.length}.`);
  }
  return new Map(inputNames.map((name, index) => [name, values[index]]));
}

/** Validates all values first, so that invalid `values` change nothing. */
export function importValues(example, values) {
  const valuesByName = mapFeatureValues(values, example.metadata.inputs);
  for (const { name } of example.fields) {
    const value = valuesByName.get(name);
    if (value === undefined) throw new Error(`${name} is absent; pass null if it is unknown.`);
    if (value && typeof value === "object") throw new Error(`${name} must be a single value.`);
  }
  example.setValues(valuesByName);
}

/** Resolves to true if the example was replaced, or null if the dialog was closed. */
export function editExampleAsJson(example) {
  const textarea = createElement("textarea", { rows: 10, spellcheck: "false" });
  textarea.value = `{"features": ${example.serializeFields()}}`;
  return openFormDialog({
    heading: "The example as JSON",
    content: createLabel("Copy it, or paste another body for /classify", textarea),
    submitLabel: "Fill the form",
    onSubmit() {
      importValues(example, parseJson(textarea.value)?.features);
      return true;
    },
  });
}
