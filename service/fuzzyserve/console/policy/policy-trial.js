// Validates the text in the editor and decides the example with it, both on the service.

import { createProbabilityChart } from "../answer/details.js";
import { getPolicyBasis } from "../answer/policy-basis.js";
import { createSummary } from "../answer/summary.js";
import { getModelPath, sendRequest } from "../common/api.js";
import {
  createCallout,
  createElement,
  createHint,
  createLabel,
  createName,
  getById,
  setChildren,
  updateChildren,
} from "../common/dom.js";
import { createPolicyField } from "../example/example.js";
import { createExtraFieldCallouts } from "./extra-fields.js";
import { listFieldNames, parsePolicyText } from "./policy-document.js";
import { createPolicyOutline } from "./policy-outline.js";

const MAX_VISIBLE_FIELDS = 24;

const trialContainer = getById("policy-trial");
const fieldContainer = getById("policy-fields");

function renderFieldInputs(example, fields, onEdit) {
  if (fieldContainer.contains(document.activeElement)) return; // It would reset the caret.
  function createInput(field) {
    const input = createElement("input", { placeholder: "missing", spellcheck: "false" });
    input.value = example.getText(field);
    input.oninput = () => {
      example.setText(field, input.value);
      onEdit();
    };
    return createLabel(createName(field.name), input);
  }
  setChildren(fieldContainer, fields.slice(0, MAX_VISIBLE_FIELDS).map(createInput));
}

function renderValidation(errorMessage, fieldCallouts) {
  getById("policy-text").ariaInvalid = Boolean(errorMessage);
  updateChildren(
    getById("policy-validation"),
    createCallout(
      errorMessage ? "error" : "success",
      errorMessage ?? "The policy is valid for this model.",
    ),
    fieldCallouts,
  );
}

/** `onEdit` is called when a field is edited. */
export async function runTrial(example, text, storedPolicy, onEdit, signal) {
  const path = getModelPath(example.metadata.model, "/policy/trial");
  const postTrial = (members) => sendRequest("POST", path, { body: `{${members}}`, signal });
  let policy;
  try {
    policy = parsePolicyText(text);
    await postTrial(`"policy": ${text}`);
  } catch (error) {
    if (policy !== undefined && ![413, 422].includes(error.status)) throw error;
    renderValidation(error.message);
    updateChildren(trialContainer, createHint("Correct the policy to try it."));
    getById("policy-outline").hidden = true;
    return;
  }

  const fields = listFieldNames(policy).map(
    (name) => example.features.find((feature) => feature.name === name) ?? createPolicyField(name),
  );
  const features = example.serializeFields([...new Set([...example.features, ...fields])]);
  let answer = null;
  try {
    ({ answer } = await postTrial(`"policy": ${text}, "example": {"features": ${features}}`));
    const summary = createSummary(answer, getPolicyBasis(policy, answer.decided_by));
    updateChildren(
      trialContainer,
      createElement("div", {}, summary),
      createProbabilityChart(answer),
    );
  } catch (error) {
    if (error.status !== 422) throw error;
    updateChildren(
      trialContainer,
      createCallout("warning", `The example is rejected: ${error.message}`),
    );
  }
  renderValidation(null, createExtraFieldCallouts(example, policy, storedPolicy));
  renderFieldInputs(example, fields, onEdit);
  updateChildren(getById("policy-outline"), createPolicyOutline(policy, answer?.decided_by));
  getById("policy-outline").hidden = false;
}
