// The accuracy of the recorded predictions, against that of the version's original upload.

import {
  createCallout,
  createColumns,
  createElement,
  createHint,
  createTable,
} from "../common/dom.js";
import {
  formatCount,
  formatNumber,
  formatPercent,
  formatSigned,
  NO_DATA,
} from "../common/format.js";

const MEASURES = [
  { key: "accuracy", name: "Accuracy", format: formatPercent },
  { key: "log_loss", name: "Log loss", format: formatNumber },
  { key: "calibration_error", name: "Calibration error", format: formatNumber },
];

function createScoreTable(served) {
  const rows = MEASURES.map(({ key, name, format }) => [
    name,
    format(served[key]),
    served.original ? format(served.original[key]) : NO_DATA,
  ]);
  return createTable(["Measure", "As served", "Original upload"], rows, "comparison");
}

function formatGain({ accuracy, original, labels }) {
  const basis = `On ${formatCount(labels, "recorded decision")} with feedback`;
  if (!original) return `${basis}. This version has no original upload to compare with.`;
  const gain = formatSigned(100 * (accuracy - original.accuracy), 1);
  return `${basis}, learning has changed the accuracy by ${gain} points.`;
}

/** `model` is an entry of /admin/models. */
export function createServedScores(model) {
  const served = model?.versions.find(({ active }) => active)?.served;
  return [
    createElement("h2", {}, "Served accuracy"),
    model?.serving_original &&
      createCallout(
        "warning",
        "Learning does clearly worse, so the original upload answers for now.",
      ),
    served
      ? createColumns(
          [
            createElement("p", {}, formatGain(served)),
            createHint("A lower log loss or calibration error is better."),
          ],
          createScoreTable(served),
        )
      : createHint(
          "No labels yet. Classify with ?record=true, and send each outcome to /feedback.",
        ),
  ];
}
