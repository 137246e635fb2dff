// How the served values differ from those in training, by feature.

import { createPairedBars } from "../charts/paired-bars.js";
import { getModelPath, sendRequest } from "../common/api.js";
import {
  createBadge,
  createButton,
  createCallout,
  createElement,
  createHint,
  createName,
} from "../common/dom.js";
import { formatCount, formatDate, formatInteger, formatNumber } from "../common/format.js";
import { parsePageIndex } from "../common/pagination.js";
import { updateRouteParams } from "../common/router.js";

const PAGE_SIZE = 8;
const MAX_PAGES = 25;
const HELP =
  "The score is the population stability index. Features that drifted come first, then those " +
  "whose shift affects the predictions most.";

const getPageCount = (params) => Math.min(1 + parsePageIndex(params.features), MAX_PAGES);

export function fetchDrift({ modelName, params }, signal) {
  const query = { limit: PAGE_SIZE * getPageCount(params) };
  return sendRequest("GET", getModelPath(modelName, "/drift"), { query, signal });
}

function createStatus({
  status,
  window,
  drifted_count: driftedCount,
  feature_count: featureCount,
  predictions,
}) {
  const rowText = formatCount(window.rows, "row");
  if (status === "no_reference") {
    return createHint(
      "This version has no training distributions, so its first rows become the reference. ",
      `It has ${rowText} so far.`,
    );
  }
  if (status === "too_few_rows") {
    return createHint(
      `Drift is scored from ${formatInteger(window.min_rows)} served rows on. `,
      `It has ${rowText} so far.`,
    );
  }
  const scope = `in the latest ${rowText}, up to ${formatDate(window.end)}`;
  if (status === "stable") return createCallout("success", `Nothing has drifted ${scope}.`);
  const subjects = [
    driftedCount > 0 && `${formatInteger(driftedCount)} of ${formatCount(featureCount, "feature")}`,
    predictions.drifted && "the predictions",
  ];
  return createCallout("warning", `Drift in ${subjects.filter(Boolean).join(" and ")}, ${scope}.`);
}

function createDriftCard(title, { score, threshold, drifted, bins }, referenceName) {
  const usedBins = bins
    .filter(({ reference, current }) => reference || current)
    .map(({ label, reference, current }) => ({ label, before: reference, after: current }));
  return createElement(
    "figure",
    { class: "card effect-card", "aria-label": title },
    createElement(
      "div",
      { class: "section-header" },
      createElement("h3", {}, createName(title), " ", drifted && createBadge("drifted", "warning")),
      score !== null && createHint(`score ${score.toFixed(2)}, limit ${formatNumber(threshold)}`),
    ),
    usedBins.length > 0
      ? createPairedBars(usedBins, referenceName, "served")
      : createHint("No rows yet."),
  );
}

export function createDriftReport(drift, { modelName, params }) {
  const { features, predictions, reference, feature_count: featureCount } = drift;
  const referenceName = reference.source === "training" ? "training" : "first rows";
  const pageCount = getPageCount(params);
  const showMore = () =>
    updateRouteParams(modelName, { features: pageCount + 1 }, { replace: true });
  return [
    createElement(
      "div",
      { "data-model": modelName },
      createElement("h2", {}, "Drift"),
      createHint(HELP),
    ),
    createStatus(drift),
    createElement(
      "div",
      { class: "chart-grid" },
      features.map((feature) => createDriftCard(feature.name, feature, referenceName)),
      createDriftCard("Predicted classes", predictions, referenceName),
    ),
    featureCount > features.length &&
      createElement(
        "div",
        { class: "pagination" },
        createHint(`The first ${features.length} of ${formatCount(featureCount, "feature")}`),
        pageCount < MAX_PAGES && createButton("Show more", showMore, { "data-key": "more" }),
      ),
  ];
}
