// The Score view: classifies a dropped CSV file, and offers the results as a download.

import { createBarChart } from "../charts/bar-chart.js";
import { auth, LatestTaskRunner } from "../common/api.js";
import { isDialogOpen } from "../common/dialog.js";
import {
  createButton,
  createCallout,
  createElement,
  createHint,
  createName,
  createTable,
  getById,
  setChildren,
  setText,
} from "../common/dom.js";
import { formatCount, formatInteger, formatPercent } from "../common/format.js";
import { createTruncatedList } from "../common/truncated-list.js";
import { loadExample } from "../example/example.js";
import { scoreFile } from "./batch.js";
import { createCsvBlob } from "./csv.js";

const PREVIEW_ROW_COUNT = 10;
const MAX_LISTED_ERRORS = 5;
const MAX_LISTED_COLUMNS = 16;
const PREVIEW_HEADINGS = {
  row: "Row",
  id: "Id",
  decision: "Decision",
  decided_by: "Decided by",
  class: "Class",
  confidence: "Confidence",
  reasons_for_class: "Reasons",
};

const section = getById("score");
const dropZone = getById("drop-zone");
const fileInput = getById("score-file");
const statusContainer = getById("score-status");
const resultContainer = getById("score-results");
const taskRunner = new LatestTaskRunner();

let modelName;
let downloadUrl;

function clearResults() {
  taskRunner.abort();
  URL.revokeObjectURL(downloadUrl);
  setChildren(statusContainer);
  setChildren(resultContainer);
}

function createPanel(heading, content) {
  return createElement(
    "section",
    { class: "card panel" },
    createElement("h2", {}, heading),
    content,
  );
}

function createCountPanel(heading, records, column) {
  const bars = [...Map.groupBy(records, (record) => record[column] ?? "none")]
    .map(([label, { length }]) => ({
      label,
      detail: `(${formatInteger(length)})`,
      value: length,
      valueText: formatPercent(length / records.length),
    }))
    .sort((left, right) => right.value - left.value);
  return createPanel(heading, createBarChart(bars, { maxValue: records.length }));
}

function createErrorPanel(records) {
  const createItem = ({ error }) => createElement("li", {}, createName(error));
  const items = createTruncatedList(records, MAX_LISTED_ERRORS, createItem, "li");
  return createPanel(
    `${formatCount(records.length, "row")} rejected`,
    createElement("ul", { class: "error-list" }, items),
  );
}

/** Names the class, since the reasons against it can be those for the decision. */
function createReasonCell(record) {
  const createLine = (prefix, text) =>
    text &&
    createElement(
      "p",
      {},
      createElement("b", {}, prefix, createName(record.class), ": "),
      createName(text),
    );
  return createElement(
    "div",
    {},
    createLine("For ", record.reasons_for_class),
    createLine("Against ", record.reasons_against_class),
  );
}

function formatCell(record, name) {
  if (name === "reasons_for_class") return createReasonCell(record);
  return name === "confidence" ? formatPercent(Number(record[name])) : createName(record[name]);
}

function createPreview(records, columns) {
  const names = Object.keys(PREVIEW_HEADINGS).filter((name) => columns.includes(name));
  const rows = records
    .slice(0, PREVIEW_ROW_COUNT)
    .map((record) => names.map((name) => formatCell(record, name)));
  return [
    createTable(
      names.map((name) => PREVIEW_HEADINGS[name]),
      rows,
    ),
    records.length > rows.length &&
      createHint(`These are the first ${rows.length}. The download has every row.`),
  ];
}

function renderResults(file, { records, columns, summary }) {
  const scored = records.filter((record) => !record.error);
  const rejected = records.filter((record) => record.error);
  const rows = records.map((record) => columns.map((name) => record[name]));
  downloadUrl = URL.createObjectURL(createCsvBlob([columns, ...rows]));
  const download = `${file.name.replace(/(\.\w{1,4})+$/, "")}-scored.csv`;
  setChildren(
    statusContainer,
    createElement(
      "div",
      { class: "section-header" },
      createElement(
        "h2",
        {},
        `Version ${summary.version} scored ${formatInteger(scored.length)} of `,
        `${formatCount(records.length, "row")} in `,
        createName(file.name),
      ),
      createElement(
        "a",
        { class: "button primary", href: downloadUrl, download },
        "Download the results",
      ),
    ),
  );
  setChildren(
    resultContainer,
    createElement(
      "div",
      { class: "chart-grid" },
      columns.includes("decision") && createCountPanel("Decisions", scored, "decision"),
      scored.length > 0 && createCountPanel("Classes", scored, "class"),
      rejected.length > 0 && createErrorPanel(rejected),
    ),
    scored.length > 0 && createPreview(scored, columns),
  );
}

function startScoring(file) {
  clearResults();
  const progress = createElement("progress", { "aria-label": "Sent" });
  setChildren(
    statusContainer,
    createElement(
      "div",
      { class: "toolbar" },
      "Scoring ",
      createName(file.name),
      progress,
      createButton("Cancel", clearResults),
    ),
  );
  const options = {
    hasReasons: getById("score-reasons").checked,
    onProgress: (fraction) => (progress.value = fraction),
  };
  taskRunner.run(
    async (signal) => renderResults(file, await scoreFile(modelName, file, { ...options, signal })),
    (error) =>
      setChildren(
        statusContainer,
        createCallout("error", createName(file.name), ` was not scored: ${error.message}`),
      ),
  );
}

function formatHelp({ fields }) {
  const names = fields.map(({ name }) => name);
  const isShort = names.length <= MAX_LISTED_COLUMNS;
  return [
    `Its header must name ${isShort ? names.join(", ") : formatCount(names.length, "input")}.`,
    "A column named id is copied. The rows count as traffic in the metrics and in drift.",
  ].join(" ");
}

export const scoreView = {
  getRefreshKey: () => null,
  async load(context, signal) {
    if (context.modelName !== modelName) clearResults();
    modelName = context.modelName;
    setText(getById("score-help"), formatHelp(await loadExample(context, signal)));
  },
};

fileInput.onchange = () => {
  if (fileInput.files.length) startScoring(fileInput.files[0]);
  fileInput.value = ""; // Choosing the same file again must fire the event again.
};
// The whole page accepts the drop, since the browser would otherwise leave it to show the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (section.hidden || isDialogOpen() || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dropZone.classList.toggle("active", type === "dragover");
    if (type === "drop" && event.dataTransfer.files.length)
      startScoring(event.dataTransfer.files[0]);
  });
}
addEventListener("authchange", () => auth.token || clearResults());
