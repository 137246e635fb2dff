// The Policy view: an editor whose text is validated and tried as it changes.

import {
  CHANGE_TIMEOUT_SECONDS,
  fetchOptional,
  getModelPath,
  LatestTaskRunner,
  sendRequest,
} from "../common/api.js";
import { createDebouncedCall } from "../common/debounce.js";
import { openFormDialog } from "../common/dialog.js";
import {
  createCallout,
  createHint,
  getById,
  setOptions,
  setText,
  updateChildren,
} from "../common/dom.js";
import { formatDate } from "../common/format.js";
import { buildRouteHash } from "../common/router.js";
import { loadExample } from "../example/example.js";
import { requestRefresh } from "../shell/catalog.js";
import { createModelCondition, showNotice } from "../shell/notice.js";
import { createExtraFieldCallouts } from "./extra-fields.js";
import { createStarterPolicy, formatPolicy, parsePolicyText } from "./policy-document.js";
import { runTrial } from "./policy-trial.js";

const MAX_LISTED_REVISIONS = 50;
const UNKNOWN_OUTCOME_TEXT =
  "The policy may have been changed all the same; this view shows its current revision.";

const editor = getById("policy-text");
const historySelect = getById("policy-history");
const taskRunner = new LatestTaskRunner();
const historyRunner = new LatestTaskRunner();
const scheduleTrial = createDebouncedCall(startTrial);
// Unsaved edits by model, each with its `text` and the `baseRevision` from which it started.
const drafts = new Map();

let example;
let stored; // The policy that is in force, or null.

const getModelName = () => example.metadata.model;
const getStoredText = () =>
  formatPolicy(stored ?? createStarterPolicy(example.metadata.class_names));

function formatState(draft) {
  if (draft && draft.baseRevision !== (stored?.revision ?? null)) {
    return "Someone has changed the policy since you began. Copy your edits, then discard them.";
  }
  const since = stored?.created ? `, since ${formatDate(stored.created)}` : "";
  const storedText = stored
    ? `Revision ${stored.revision} is in force${since}.`
    : "This model has no policy.";
  if (draft) return `${storedText} Your changes are not saved.`;
  return stored ? storedText : `${storedText} Here is one to start from.`;
}

function renderControls() {
  const draft = drafts.get(getModelName());
  const revisions = (stored?.history ?? [])
    .filter(({ revision, deleted }) => !deleted && revision !== stored.revision)
    .sort((left, right) => right.revision - left.revision)
    .slice(0, MAX_LISTED_REVISIONS);
  const options = revisions.map(({ revision, created }) => [
    String(revision),
    `Revision ${revision}, ${formatDate(created)}`,
  ]);
  setText(getById("policy-state"), formatState(draft));
  setOptions(historySelect, [["", "Earlier revisions"], ...options], "");
  historySelect.hidden = !revisions.length;
  getById("policy-save").hidden = Boolean(stored) && !draft;
  getById("policy-discard").hidden = !draft;
  getById("policy-remove").hidden = !stored;
}

function renderError(error) {
  updateChildren(
    getById("policy-validation"),
    createCallout("error", `The policy could not be checked: ${error.message}`),
  );
}

function startTrial() {
  scheduleTrial.cancel();
  return taskRunner.run(
    (signal) => runTrial(example, editor.value, stored, scheduleTrial, signal),
    renderError,
  );
}

function handleEdit() {
  const baseRevision = drafts.get(getModelName())?.baseRevision;
  if (editor.value === getStoredText()) drafts.delete(getModelName());
  else
    drafts.set(getModelName(), {
      text: editor.value,
      baseRevision: baseRevision === undefined ? (stored?.revision ?? null) : baseRevision,
    });
  renderControls();
  scheduleTrial();
}

function setEditorText(text) {
  editor.value = text;
  handleEdit();
}

/** Parses `text` again, because the latest trial can lag behind the editor. */
function createSaveCallouts(text) {
  let policy = null;
  try {
    policy = parsePolicyText(text);
  } catch {
    // The service reports the syntax error when the dialog is submitted.
  }
  return createExtraFieldCallouts(example, policy, stored);
}

/** Stores `text`, or removes the policy if it is null. */
async function promptForChange(text, dialogOptions) {
  const modelName = getModelName();
  const draft = text !== null && drafts.get(modelName);
  const ifMatch = draft ? draft.baseRevision : (stored?.revision ?? null);

  async function sendChange(signal) {
    const options = {
      body: text ?? undefined,
      ifMatch,
      signal,
      timeoutSeconds: CHANGE_TIMEOUT_SECONDS,
    };
    try {
      return await sendRequest(
        text === null ? "DELETE" : "PUT",
        getModelPath(modelName, "/policy"),
        options,
      );
    } catch (error) {
      if (error.status === 412)
        throw new Error("Nothing was changed, as someone has changed the policy meanwhile.");
      throw error.isTransient ? new Error(`${error.message}. ${UNKNOWN_OUTCOME_TEXT}`) : error;
    }
  }

  const response = await openFormDialog({ ...dialogOptions, onSubmit: sendChange });
  if (response) drafts.delete(modelName);
  requestRefresh();
  if (!response) return;
  const revision = text === null ? null : response.revision;
  showNotice(
    revision ? `Revision ${revision} of the policy is in force.` : "The policy is removed.",
    {
      isStillTrue: createModelCondition(modelName, "policy_revision", revision),
    },
  );
}

export const policyView = {
  needsAdmin: true,
  async load(context, signal) {
    if (context.modelName !== example?.metadata.model) historyRunner.abort();
    [example, stored] = await Promise.all([
      loadExample(context, signal),
      fetchOptional(getModelPath(context.modelName, "/policy"), { signal }),
    ]);
    // A save whose response was lost leaves a draft that equals the stored policy.
    if (drafts.get(context.modelName)?.text === getStoredText()) drafts.delete(context.modelName);
    const text = drafts.get(context.modelName)?.text ?? getStoredText();
    if (editor.value !== text) editor.value = text;
    getById("policy-try-link").href = buildRouteHash(context.modelName, "try");
    renderControls();
    await startTrial();
  },
};

editor.oninput = handleEdit;
historySelect.onchange = () => {
  const options = { query: { revision: historySelect.value } };
  historyRunner.run(async (signal) => {
    const path = getModelPath(getModelName(), "/policy");
    setEditorText(formatPolicy(await sendRequest("GET", path, { ...options, signal })));
  }, renderError);
};
getById("policy-form").onsubmit = (event) => {
  event.preventDefault();
  promptForChange(editor.value, {
    heading: `Save the policy of ${getModelName()}?`,
    content: [
      createHint("It decides every request from then on."),
      createSaveCallouts(editor.value),
    ],
    submitLabel: "Save and apply",
  });
};
getById("policy-discard").onclick = () => {
  setEditorText(getStoredText());
  editor.focus();
};
getById("policy-remove").onclick = () => {
  promptForChange(null, {
    heading: `Remove the policy of ${getModelName()}?`,
    content: createHint(
      "Answers then have no decision, which can break callers. The history is kept.",
    ),
    submitLabel: "Remove",
  });
};
