// A heat map. It is a table, so that a screen reader can read each cell.

import { createElement, createName } from "../common/dom.js";
import { findMax } from "../common/numbers.js";

const MAX_NUMBER_LABELS = 7;
const MAX_LABEL_LENGTH = 15;
const MAX_UPRIGHT_LENGTH = 3;

function createHeader(scope, { terms, positions }, index) {
  const step = Math.ceil(positions.length / MAX_NUMBER_LABELS);
  const isVisible = index >= positions.length || index % step === 0;
  const label = createElement("bdi", { class: !isVisible && "visually-hidden" }, terms[index]);
  return createElement("th", { scope, title: terms[index] }, label);
}

/**
 * `getCell(rowIndex, columnIndex)` returns a `text` and an `intensity` from -1 to 1, which is null
 * for a cell without data. A numeric `rowAxis` ascends upward.
 */
export function createHeatMap(rowAxis, columnAxis, getCell) {
  function createCell(rowIndex, columnIndex) {
    const { text, intensity } = getCell(rowIndex, columnIndex);
    const attributes = {
      class: intensity === null ? "no-data" : intensity < 0 ? "negative" : "positive",
      style: { "--intensity": `${Math.round(100 * Math.abs(intensity))}%` },
      title: `${rowAxis.terms[rowIndex]}, ${columnAxis.terms[columnIndex]}: ${text}`,
    };
    return createElement(
      "td",
      attributes,
      createElement("span", { class: "visually-hidden" }, text),
    );
  }

  const columnIndices = [...columnAxis.terms.keys()];
  const rows = rowAxis.terms.map((_, rowIndex) =>
    createElement(
      "tr",
      {},
      createHeader("row", rowAxis, rowIndex),
      columnIndices.map((columnIndex) => createCell(rowIndex, columnIndex)),
    ),
  );
  const labelLength = findMax(rowAxis.terms.map((term) => term.length));
  const hasShortNumbers =
    columnAxis.positions.length > 0 &&
    columnAxis.terms.every((term) => term.length <= MAX_UPRIGHT_LENGTH);
  const headerRow = createElement(
    "tr",
    {},
    createElement("td"),
    columnIndices.map((index) => createHeader("col", columnAxis, index)),
  );
  return createElement(
    "table",
    {
      class: "heat-map",
      style: { "--label-width": `${Math.min(labelLength + 1, MAX_LABEL_LENGTH)}ch` },
    },
    createElement(
      "caption",
      {},
      "Rows: ",
      createName(rowAxis.name),
      ". Columns: ",
      createName(columnAxis.name),
      ".",
    ),
    createElement("thead", { class: !hasShortNumbers && "rotated" }, headerRow),
    createElement("tbody", {}, rowAxis.positions.length ? rows.toReversed() : rows),
  );
}
