// The example that the user edits. It starts from typical values, and each model has its own.

import { auth, sendRequest } from "../common/api.js";
import { serializeScalar } from "../common/json.js";
import { formatTypicalValue, formatValue, parseValue } from "./feature-values.js";

const MAX_CATEGORIES = 20_000;

const textsByModel = new Map();
let cachedProfile = { key: null };

/** Describes an input that only a policy reads. Any JSON scalar is valid for it. */
export function createPolicyField(name) {
  return { name, type: "policy", categories: [], typical: null };
}

// Includes the type, so that typed text outlasts a switch only if it can still be valid.
const getFieldKey = ({ type, name }) => `${type} ${name}`;

class Example {
  #texts;

  constructor(metadata, profile) {
    const features = new Map(metadata.features.map((feature) => [feature.name, feature]));
    this.metadata = metadata;
    /** The inputs that the model uses, the most important first. */
    this.features = profile.inputs
      .filter(({ name }) => features.has(name))
      .map((input) => ({ ...features.get(input.name), ...input }));
    /** All that a request needs. */
    this.fields = [...this.features, ...profile.policy_fields.map(createPolicyField)];
    if (!textsByModel.has(metadata.model)) textsByModel.set(metadata.model, new Map());
    this.#texts = textsByModel.get(metadata.model);
  }

  getText(field) {
    return this.#texts.get(getFieldKey(field)) ?? formatTypicalValue(field);
  }

  setText(field, text) {
    this.#texts.set(getFieldKey(field), text);
  }

  getValue(field) {
    return parseValue(field, this.getText(field));
  }

  resetValues() {
    this.#texts.clear();
  }

  /** Sets the fields that `valuesByName` has. */
  setValues(valuesByName) {
    for (const field of this.fields) {
      const value = valuesByName.get(field.name);
      if (value !== undefined) this.setText(field, formatValue(field, value));
    }
  }

  /** Concatenates strings, because an object would reorder integer keys and drop `__proto__`. */
  serializeFields(fields = this.fields) {
    const members = fields.map(
      (field) => `${serializeScalar(field.name)}: ${serializeScalar(this.getValue(field))}`,
    );
    return `{${members.join(", ")}}`;
  }
}

export function fetchMetadata(modelName, maxCategories, signal) {
  return sendRequest("GET", "metadata", {
    query: { model: modelName, categories: maxCategories },
    signal,
  });
}

/** Learning changes the importances, but the fields must not move while the user edits them. */
async function fetchProfile(metadata, policyRevision, signal) {
  const { model, version } = metadata;
  const key = JSON.stringify([model, version, policyRevision, Boolean(auth.token)]);
  if (cachedProfile.key !== key) {
    const profile = await sendRequest("GET", "profile", { query: { model }, signal });
    cachedProfile = { key, profile };
  }
  return cachedProfile.profile;
}

export async function loadExample({ modelName, model }, signal) {
  const metadata = await fetchMetadata(modelName, MAX_CATEGORIES, signal);
  return new Example(metadata, await fetchProfile(metadata, model?.policy_revision, signal));
}
