// Writes CSV that a spreadsheet opens as text, with the same escaping as `fuzzyserve predict`.

const FORMULA_PATTERN = /^[=@\t\r+-]/;
const SIGNED_NUMBER_PATTERN = /^[+-][ \d.,]*$/;
const NEEDS_QUOTES_PATTERN = /[",;\t\r\n]/;
const BYTE_ORDER_MARK = "\ufeff"; // Without it, Excel does not read UTF-8.

function formatCell(value) {
  const text = String(value ?? "");
  const isFormula = FORMULA_PATTERN.test(text) && !SIGNED_NUMBER_PATTERN.test(text);
  const safeText = isFormula ? `'${text}` : text;
  return NEEDS_QUOTES_PATTERN.test(safeText) ? `"${safeText.replaceAll('"', '""')}"` : safeText;
}

/** `rows` is an iterable of arrays. */
export function createCsvBlob(rows) {
  const lines = Array.from(rows, (row) => `${row.map(formatCell).join(",")}\r\n`);
  return new Blob([BYTE_ORDER_MARK, lines.join("")], { type: "text/csv" });
}
