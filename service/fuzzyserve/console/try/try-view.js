// The Try view. It renders one page of the example's fields, but sends all of them to /classify.

import { inferModelKind } from "../answer/classes.js";
import { createDetailSections } from "../answer/details.js";
import { fetchPolicyBasis } from "../answer/policy-basis.js";
import { createReasonSections } from "../answer/reasons.js";
import { createSummary } from "../answer/summary.js";
import { LatestTaskRunner, sendRequest } from "../common/api.js";
import { createDebouncedCall } from "../common/debounce.js";
import { createCallout, createHint, getById, updateChildren } from "../common/dom.js";
import { toPercentage } from "../common/format.js";
import { loadExample } from "../example/example.js";
import { editExampleAsJson } from "../example/json-dialog.js";
import { findLiveModel, findStoredModel } from "../shell/catalog.js";
import { createCounterfactualSection } from "./counterfactual.js";
import { FieldList } from "./field-list.js";

const MAX_REASONS = 50;
const DEBOUNCE_MILLISECONDS = 150;

const container = getById("try-layout");
const taskRunner = new LatestTaskRunner();
const scheduleUpdate = createDebouncedCall(updateView, DEBOUNCE_MILLISECONDS);
const fieldList = new FieldList(handleEdit, updateView);

let example;
let modelKind;
let prediction = null; // Null until the current values have been classified.
let hasCounterfactual = false;

function renderAnswer(summary, reasons, details) {
  updateChildren(getById("answer-summary"), summary);
  updateChildren(getById("answer-reasons"), reasons);
  updateChildren(getById("answer-details"), details);
}

function renderError(error) {
  prediction = null;
  container.ariaBusy = false;
  renderAnswer(createCallout("error", error.message));
}

/** Returns null if no canary is running, or if the token cannot list rollouts. */
function findCanary(modelName) {
  const rollout = findStoredModel(modelName)?.rollout;
  return rollout?.state === "running" && !rollout.shadow ? rollout : null;
}

// The service never routes the id "console" to a canary.
function createCanaryNote() {
  const canary = findCanary(example.metadata.model);
  if (!canary) return null;
  return createHint(
    `This is the live version's answer. The canary, version ${canary.version}, answers `,
    `${toPercentage(canary.fraction)}% of real requests.`,
  );
}

function renderPrediction(basis) {
  const kind = inferModelKind(prediction);
  const missingFields = example.fields.filter((field) => example.getValue(field) === null);
  const handlers = { onToggle: toggleCounterfactual, onApply: applyChanges };
  const { version } = prediction;
  const versionNote =
    version !== example.metadata.version &&
    createCallout("warning", `Version ${version} answered, after a switch.`);
  renderAnswer(
    [createSummary(prediction, basis), versionNote, createCanaryNote()],
    [
      createReasonSections(prediction, basis, kind),
      kind === "additive" && createCounterfactualSection(example, prediction, handlers),
    ],
    createDetailSections(
      prediction,
      kind,
      missingFields.map(({ name }) => name),
    ),
  );
}

/** Resolves to the name of the invalid feature if the service responds with 422. */
async function classifyExample(signal) {
  const { model } = example.metadata;
  const counterfactual = (hasCounterfactual && modelKind === "additive") || null;
  const query = { model, reasons: MAX_REASONS, counterfactual };
  const body = `{"id": "console", "features": ${example.serializeFields()}}`;
  try {
    const response = await sendRequest("POST", "classify", { query, body, signal });
    const basis = await fetchPolicyBasis(response, signal);
    prediction = response;
    renderPrediction(basis);
    return null;
  } catch (error) {
    if (error.status !== 422) throw error;
    renderAnswer(createCallout("error", error.message));
    return error.field;
  }
}

async function renderView(signal) {
  scheduleUpdate.cancel();
  const invalidFeature = prediction ? null : await classifyExample(signal);
  // A new version has other rules than those that /sketch would draw.
  const isSameVersion = prediction?.version === example.metadata.version;
  await fieldList.renderPage(example, isSameVersion ? prediction : null, invalidFeature, signal);
  container.ariaBusy = false;
}

function updateView() {
  container.ariaBusy = true;
  taskRunner.run(renderView, renderError);
}

function classifyAgain() {
  prediction = null;
  updateView();
}

function handleEdit(feature, text) {
  example.setText(feature, text);
  taskRunner.abort();
  prediction = null;
  container.ariaBusy = true;
  scheduleUpdate();
}

function showNewValues() {
  fieldList.renderValues(example);
  classifyAgain();
}

function toggleCounterfactual(isOpen) {
  hasCounterfactual = isOpen;
  classifyAgain();
}

function applyChanges(valuesByName) {
  example.setValues(valuesByName);
  hasCounterfactual = false;
  getById("answer-reasons").querySelector(".disclosure").focus();
  showNewValues();
}

export const tryView = {
  getRefreshKey: (modelName) => [findLiveModel(modelName)?.revision, findCanary(modelName)],
  async load(context, signal) {
    const previousModelName = example?.metadata.model;
    example = await loadExample(context, signal);
    // Reinsertion resets the scroll position. Setting `scrollTop` has no effect in a hidden view.
    if (context.modelName !== previousModelName) container.prepend(getById("answer"));
    modelKind = context.model?.kind;
    prediction = null;
    // The Policy and Decisions views also set values.
    if (getById("try").hidden) fieldList.renderValues(example);
    // An edit aborts this task and starts its own, which then shows any error in the answer.
    await taskRunner.run(renderView, (error) => {
      renderError(error);
      throw error;
    });
  },
};

getById("example").onsubmit = (event) => {
  event.preventDefault();
  classifyAgain();
};
getById("reset-example").onclick = () => {
  example.resetValues();
  showNewValues();
};
getById("json-button").onclick = async () => {
  if (await editExampleAsJson(example)) showNewValues();
};
