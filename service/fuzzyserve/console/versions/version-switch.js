// Code shared by upload, activation, rollback and reset.

import { CHANGE_TIMEOUT_SECONDS, getModelPath, sendRequest } from "../common/api.js";
import { openFormDialog } from "../common/dialog.js";
import { createCheckbox, createHint, createLabel } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { buildRouteHash } from "../common/router.js";
import { fetchStoredModels, requestRefresh } from "../shell/catalog.js";
import { createModelCondition, showNotice } from "../shell/notice.js";

export const CARRY_PINNED_LABEL = "Carry pinned rules over";
export const FORCE_LABEL = "Go ahead despite any warning";

const CHECK_ADVICE = "It may still complete, so check Versions before you repeat it.";
const CHECK_COUNT = 4;
const CHECK_INTERVAL_MILLISECONDS = 1000;
const ACTION_LABELS = { activate: "Activate", rollback: "Roll back to", reset: "Reset" };

/** Replaces the query parameters in a conflict's message with the dialog's checkboxes. */
export function describeConflict(modelName, error) {
  if (error.status === 412) {
    return (
      `Nothing was changed, as someone has switched ${modelName} meanwhile ` +
      `(${error.message}). Close this and look again.`
    );
  }
  return error.message
    .replace("pass ?pinned=drop", `clear “${CARRY_PINNED_LABEL}”`)
    .replace("pass ?force=true", `tick “${FORCE_LABEL}”`);
}

/** Resolves to the result of `findVersion`, or to null if the listing does not show one. */
async function findSwitchedVersion(modelName, findVersion, error, signal) {
  const checkCount = error.isTransient ? CHECK_COUNT : 1;
  for (let checkIndex = 0; checkIndex < checkCount; checkIndex += 1) {
    if (checkIndex)
      await new Promise((resolve) => setTimeout(resolve, CHECK_INTERVAL_MILLISECONDS));
    signal.throwIfAborted();
    const models = await fetchStoredModels(signal).catch(() => []);
    const model = models.find(({ name }) => name === modelName);
    const version = model && findVersion(model, error);
    if (version) return version;
  }
  return null;
}

/**
 * Resolves to the response of `sendSwitch()`. If that is lost, it looks for the switch in the
 * listing: `findVersion(storedModel, error)` returns the version that it produced, if any.
 */
export async function runSwitch(modelName, sendSwitch, findVersion, signal) {
  try {
    return await sendSwitch();
  } catch (error) {
    signal.throwIfAborted();
    // A browser repeats a request whose connection breaks, and the repetition then conflicts.
    if (error.isTransient || [409, 412].includes(error.status)) {
      const version = await findSwitchedVersion(modelName, findVersion, error, signal);
      if (version) return { version, failure: error.message };
    }
    if (!error.isTransient) throw new Error(describeConflict(modelName, error));
    throw new Error(`No result: ${error.message}. The change is not listed. ${CHECK_ADVICE}`);
  }
}

function formatSwitchResult(modelName, response, isActive) {
  const { version, carried, unpinned, pruned, left_behind: unmigratedCount, failure } = response;
  const sentences = [
    `Version ${version} of ${modelName} is ${isActive ? "live" : "stored"}.`,
    carried && `It took over ${formatCount(carried, "pinned rule")}.`,
    unpinned &&
      `It lost ${formatCount(unpinned, "pinned rule")} that had been deleted or released.`,
    unmigratedCount &&
      `The version before keeps ${formatCount(unmigratedCount, "learned example")}.`,
    response.ended_rollout && `It ended the rollout of version ${response.ended_rollout}.`,
    pruned && `Old versions deleted: ${pruned.join(", ")}.`,
    failure && `The list of versions shows this, although the request ended with: ${failure}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** Opens a dialog whose `onSubmit` resolves to `modelName`, `response` and `isActive`. */
export async function openSwitchDialog(options) {
  let wasAborted = false;
  const result = await openFormDialog({ ...options, onAbort: () => (wasAborted = true) });
  if (result) history.replaceState(null, "", buildRouteHash(result.modelName));
  requestRefresh();
  if (result) {
    const { modelName, response, isActive = true } = result;
    const isLive = createModelCondition(modelName, "version", response.version);
    const isStillTrue = () => isLive() === isActive;
    showNotice(formatSwitchResult(modelName, response, isActive), { isStillTrue });
  } else if (wasAborted) {
    showNotice(`The change was not confirmed. ${CHECK_ADVICE}`, { variant: "warning" });
  }
}

/** `model` is an entry of /admin/models, and `action` is "activate", "rollback" or "reset". */
export function promptForSwitch({ name, version: activeVersion }, version, action) {
  const isActivation = action === "activate";
  const migratePinned = createCheckbox(true);
  const force = createCheckbox();
  const replacement = action === "reset" ? "Its original upload" : "It";

  function sendSwitch(signal) {
    return sendRequest("POST", getModelPath(name, `/${action}`), {
      query: { pinned: migratePinned.checked ? "carry" : "drop", force: force.checked || null },
      body: isActivation ? JSON.stringify({ version }) : undefined,
      ifMatch: activeVersion,
      signal,
      timeoutSeconds: CHANGE_TIMEOUT_SECONDS,
    });
  }

  function findVersion(model, error) {
    if (action !== "reset") return model.version === version && version;
    // A reset makes a new version, which looks like someone else's upload.
    return error.isTransient && model.version > version && model.revision === 0 && model.version;
  }

  return openSwitchDialog({
    heading: `${ACTION_LABELS[action]} version ${version} of ${name}?`,
    content: activeVersion
      ? [
          createHint(`${replacement} replaces version ${activeVersion} for every request.`),
          createLabel(CARRY_PINNED_LABEL, migratePinned),
          isActivation && createLabel(FORCE_LABEL, force),
        ]
      : createHint("It goes live at once."),
    submitLabel: "Switch",
    async onSubmit(signal) {
      return {
        modelName: name,
        response: await runSwitch(name, () => sendSwitch(signal), findVersion, signal),
      };
    },
  });
}
