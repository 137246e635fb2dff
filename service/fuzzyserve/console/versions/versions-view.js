// The Versions view, with activation, rollback and reset.

import {
  createBadge,
  createButton,
  createElement,
  createEmptyState,
  createHint,
  createName,
  createTable,
  getById,
  updateChildren,
} from "../common/dom.js";
import { formatDate, formatInteger, formatPercent, NO_DATA } from "../common/format.js";
import { catalog, findStoredModel } from "../shell/catalog.js";
import { formatKind } from "../shell/stats.js";
import { promptForSwitch } from "./version-switch.js";

const HEADINGS = ["Version", "Note", "Created", "Kind", "Learned", "Stream accuracy", "State"];
// Each kind of model adds counts of its own to these.
const COMMON_NUMBER_KEYS = ["version", "revision", "learned", "accuracy", "accuracy_window"];

function createSwitchButton(text, model, version, action, attributes) {
  const onClick = () => promptForSwitch(model, version, action);
  return createButton(text, onClick, { "data-key": `${action}-${version}`, ...attributes });
}

function formatSizes(versionInfo) {
  return Object.entries(versionInfo)
    .filter(([key, value]) => typeof value === "number" && !COMMON_NUMBER_KEYS.includes(key))
    .map(([key, count]) => `${formatInteger(count)}\u00a0${key}`)
    .join(", ");
}

function createStateCell(model, { version, active }) {
  if (active) return createBadge("live", "success");
  const { rollout } = model;
  const isCandidate = rollout?.version === version && rollout.state === "running";
  return [
    createSwitchButton("Activate", model, version, "activate", {
      "aria-label": `Activate version ${version}`,
    }),
    " ",
    isCandidate && createBadge(rollout.shadow ? "shadow" : "canary", "warning"),
  ];
}

function createVersionCells(model, versionInfo) {
  const { version, note, revision, kind, created, checkpoint, learned, accuracy } = versionInfo;
  const createDetailedCell = (text, detail) =>
    createElement("div", {}, text, detail && createHint(detail));
  return [
    createElement("strong", {}, version),
    createDetailedCell(
      note ? createName(note) : NO_DATA,
      checkpoint && `checkpoint of version ${checkpoint.of}`,
    ),
    formatDate(created),
    createDetailedCell(formatKind(kind), formatSizes(versionInfo)),
    createDetailedCell(formatInteger(learned), `revision ${formatInteger(revision)}`),
    accuracy === null
      ? NO_DATA
      : createDetailedCell(
          formatPercent(accuracy),
          `of the last ${formatInteger(versionInfo.accuracy_window)}`,
        ),
    createStateCell(model, versionInfo),
  ];
}

function createToolbar(model) {
  return createElement(
    "div",
    { class: "toolbar", "data-model": model.name },
    model.previous
      ? createSwitchButton(
          `Roll back to version ${model.previous}`,
          model,
          model.previous,
          "rollback",
        )
      : createHint("There is no earlier version to roll back to."),
    model.revision > 0 && createSwitchButton("Reset to the upload", model, model.version, "reset"),
    !model.learning && createBadge("Learning is paused", "warning"),
  );
}

export const versionsView = {
  needsAdmin: true,
  getRefreshKey: (modelName) => findStoredModel(modelName) ?? Boolean(catalog.stored),
  load({ modelName }) {
    const model = findStoredModel(modelName);
    const rows = model?.versions.toReversed().map((info) => createVersionCells(model, info));
    updateChildren(
      getById("versions"),
      model
        ? [createToolbar(model), createTable(HEADINGS, rows)]
        : catalog.stored && createEmptyState("No version has been uploaded."),
    );
  },
};
