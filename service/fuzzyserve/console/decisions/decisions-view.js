// The Decisions view, which shows a recorded decision as it was served.

import { inferModelKind } from "../answer/classes.js";
import { createDetailSections } from "../answer/details.js";
import { fetchPolicyBasis } from "../answer/policy-basis.js";
import { createReasonSections } from "../answer/reasons.js";
import { createSummary } from "../answer/summary.js";
import { sendRequest } from "../common/api.js";
import {
  createButton,
  createCallout,
  createDescriptionList,
  createElement,
  createEmptyState,
  createName,
  createSection,
  getById,
  updateChildren,
} from "../common/dom.js";
import { formatClass, formatDate } from "../common/format.js";
import { serializeJson } from "../common/json.js";
import { buildRouteHash, getRoute, updateRouteParams } from "../common/router.js";
import { createTruncatedList } from "../common/truncated-list.js";
import { loadExample } from "../example/example.js";
import { importValues } from "../example/json-dialog.js";
import { requestRefresh } from "../shell/catalog.js";

const MAX_VISIBLE_FEATURES = 30;
const DOT_SEGMENTS = [".", ".."]; // A browser resolves them in a path, even if percent-encoded.
const INTRODUCTION =
  "Enter the id of a request that was sent with ?record=true, to see the answer that it got.";

const idInput = getById("decision-id");
const container = getById("decision-record");

let context;

function createFeatureList(features) {
  if (typeof features === "string") return createElement("code", {}, features);
  const createItem = ([name, value]) =>
    createElement(
      "li",
      {},
      createElement("bdi", { class: "muted" }, Array.isArray(features) ? `[${name}]` : name),
      " ",
      createName(
        value === null ? "missing" : typeof value === "string" ? value : serializeJson(value),
      ),
    );
  const items = createTruncatedList(
    Object.entries(features),
    MAX_VISIBLE_FEATURES,
    createItem,
    "li",
  );
  return createElement("ul", { class: "value-list" }, items);
}

function createOpenButton(features) {
  const errorContainer = createElement("div", { role: "alert" });
  async function openInTry() {
    try {
      importValues(await loadExample(context), features);
      location.hash = buildRouteHash(context.modelName, "try");
    } catch (error) {
      updateChildren(
        errorContainer,
        createCallout("error", `The live version cannot take it: ${error.message}`),
      );
    }
  }
  return [createButton("Try it on the live version", openInTry), errorContainer];
}

function formatFeedback(feedback) {
  if (!feedback) return "none yet";
  return [createName(formatClass(feedback.class)), `, on ${formatDate(feedback.time)}`];
}

function createRecord(id, { features, response, time, model_hash: modelHash, feedback }, basis) {
  const kind = inferModelKind(response);
  const facts = [
    ["Id", createName(id)],
    ["Recorded", formatDate(time)],
    ["Feedback", formatFeedback(feedback)],
    ["Model hash", createElement("code", {}, modelHash)],
  ];
  return createElement(
    "div",
    { class: "columns" },
    createElement(
      "div",
      { class: "card answer" },
      createElement("div", {}, createSummary(response, basis)),
      createElement("div", {}, createReasonSections(response, basis, kind)),
      createElement("div", {}, createDetailSections(response, kind, [])),
    ),
    createElement(
      "div",
      { class: "card panel" },
      createSection("Record", createDescriptionList(facts, "facts")),
      createSection(
        "Features as sent",
        createFeatureList(features),
        typeof features !== "string" && createOpenButton(features),
      ),
    ),
  );
}

async function describeRecord(id, signal) {
  if (DOT_SEGMENTS.includes(id)) {
    return createCallout("error", `A browser cannot look up the id “${id}”. Use the client.`);
  }
  try {
    const options = { query: { model: context.modelName }, signal };
    const record = await sendRequest("GET", `decisions/${encodeURIComponent(id)}`, options);
    return createRecord(id, record, await fetchPolicyBasis(record.response, signal));
  } catch (error) {
    if (error.status === 422) return createCallout("error", error.message);
    if (error.status !== 404) throw error;
    return createEmptyState(
      `${context.modelName} has no decision with the id “${id}”. ` +
        "It was not recorded, has expired or was erased.",
    );
  }
}

export const decisionsView = {
  needsAdmin: true,
  async load(newContext, signal) {
    const { id } = newContext.params;
    if (id !== context?.params.id || getById("decisions").hidden) idInput.value = id ?? "";
    context = newContext;
    try {
      updateChildren(
        container,
        id ? await describeRecord(id, signal) : createEmptyState(INTRODUCTION),
      );
    } catch (error) {
      if (!signal.aborted) updateChildren(container); // The record could be that of another id.
      throw error;
    }
  },
};

getById("decision-form").onsubmit = (event) => {
  event.preventDefault();
  idInput.value = idInput.value.trim();
  if (idInput.value === getRoute().params.id) requestRefresh();
  else updateRouteParams(context.modelName, { id: idInput.value || null });
};
