// Starts, changes and stops a rollout.

import { CHANGE_TIMEOUT_SECONDS, getModelPath, sendRequest } from "../common/api.js";
import { openFormDialog } from "../common/dialog.js";
import {
  createCheckbox,
  createElement,
  createHint,
  createLabel,
  setOptions,
} from "../common/dom.js";
import { toPercentage } from "../common/format.js";
import { requestRefresh } from "../shell/catalog.js";
import { describeConflict, FORCE_LABEL } from "../versions/version-switch.js";

const DEFAULT_PERCENTAGE = 5;

async function openRolloutDialog(modelName, method, getOptions, dialogOptions) {
  async function sendChange(signal) {
    const options = { ...getOptions(), signal, timeoutSeconds: CHANGE_TIMEOUT_SECONDS };
    try {
      return await sendRequest(method, getModelPath(modelName, "/rollout"), options);
    } catch (error) {
      const suffix = error.isTransient ? ". The change may have been made; close this to see." : "";
      throw new Error(describeConflict(modelName, error) + suffix);
    }
  }
  await openFormDialog({ ...dialogOptions, onSubmit: sendChange });
  requestRefresh();
}

/** Returns the controls' `nodes`, and `getOptions(version)`. A `fraction` of 0 is a shadow. */
function createModeControls(fraction) {
  const createMode = (isChecked) =>
    createElement("input", { type: "radio", name: "mode", checked: isChecked, change: renderMode });
  const [shadow, canary] = [createMode(fraction === 0), createMode(fraction > 0)];
  const percentage = createElement("input", {
    type: "number",
    min: 0.01,
    max: 100,
    step: "any",
    required: true,
    value: toPercentage(fraction) || DEFAULT_PERCENTAGE,
  });
  const force = createCheckbox();
  const percentageLabel = createLabel("Percentage of requests", percentage);

  function renderMode() {
    percentageLabel.hidden = percentage.disabled = shadow.checked;
  }

  function getOptions(version) {
    const mode = shadow.checked ? { shadow: true } : { fraction: percentage.valueAsNumber / 100 };
    return { body: JSON.stringify({ version, ...mode }), query: { force: force.checked || null } };
  }

  renderMode();
  const nodes = [
    createLabel("Shadow: it sees the requests, but answers none", shadow),
    createLabel("Canary: it answers some of the requests", canary),
    percentageLabel,
    createLabel(FORCE_LABEL, force),
  ];
  return { nodes, getOptions };
}

/** `model` is an entry of /admin/models. */
export function promptForRollout({ name, versions }) {
  const versionSelect = createElement("select");
  const versionOptions = versions
    .filter(({ active }) => !active)
    .map(({ version, note }) => [String(version), note ? `${version}: ${note}` : String(version)])
    .reverse();
  setOptions(versionSelect, versionOptions, versionOptions[0][0]);
  const { nodes, getOptions } = createModeControls(0);
  return openRolloutDialog(name, "PUT", () => getOptions(Number(versionSelect.value)), {
    heading: `Start a rollout for ${name}`,
    content: [createLabel("Version", versionSelect), nodes],
    submitLabel: "Start",
  });
}

export function promptForRolloutChange({ name, version, fraction, active }) {
  const { nodes, getOptions } = createModeControls(fraction);
  const getChangeOptions = () => ({ ...getOptions(version), ifMatch: active.version });
  return openRolloutDialog(name, "PUT", getChangeOptions, {
    heading: `Change the rollout of version ${version}`,
    content: [createHint("The comparison so far is kept."), nodes],
    submitLabel: "Apply",
  });
}

export function promptForRolloutStop({ name, version, active }) {
  return openRolloutDialog(name, "DELETE", () => ({}), {
    heading: `End the rollout of version ${version}?`,
    content: createHint(
      `Version ${active.version} answers every request, and the comparison is deleted. `,
      `Version ${version} stays stored.`,
    ),
    submitLabel: "End the rollout",
  });
}
