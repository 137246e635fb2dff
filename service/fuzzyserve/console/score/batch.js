// Sends a file to /classify/batch, and converts the answers into a table.

import { ApiError, parseResponse, sendFile } from "../common/api.js";
import { formatClass, formatSigned } from "../common/format.js";
import { parseJson } from "../common/json.js";
import { fetchMetadata } from "../example/example.js";

const REASON_COUNT = 4;
const SNIFF_BYTE_COUNT = 1024;
const GZIP_SIGNATURE = [0x1f, 0x8b];

/** Throws for a binary file, for which the service would report an error on every line. */
async function validateTextFile(file) {
  let bytes;
  try {
    bytes = new Uint8Array(await file.slice(0, SNIFF_BYTE_COUNT).arrayBuffer());
  } catch {
    throw new ApiError(0, { error: "it cannot be read" });
  }
  // The service decompresses a file that has the media type of gzip.
  const isGzip = GZIP_SIGNATURE.every((byte, index) => bytes[index] === byte);
  if (!isGzip && bytes.includes(0)) {
    throw new ApiError(0, { error: "it is not a CSV file in UTF-8, as it contains binary data" });
  }
}

/** Streams the lines, because a response can exceed the maximum length of a string. */
async function* iterateLines(blob) {
  const reader = blob.stream().pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield lines;
  }
}

function formatReasons(reasons) {
  return reasons
    ?.map(({ text, contribution }) => `${text} (${formatSigned(contribution).replace("−", "-")})`)
    .join("; ");
}

/** Returns the cells of one answer by column name. */
function toRecord(answer, classNames) {
  if ("error" in answer) {
    return {
      error: `line ${answer.line}${answer.field ? `, ${answer.field}` : ""}: ${answer.error}`,
    };
  }
  const formatValue = (value) =>
    value == null ? value : (classNames.get(value) ?? formatClass(value));
  const probabilities = Object.entries(answer.probabilities ?? {});
  return {
    id: answer.id == null ? answer.id : formatClass(answer.id),
    decision: formatValue(answer.decision),
    decided_by: answer.decided_by,
    class: formatValue(answer.class),
    confidence: answer.confidence.toFixed(6),
    covered: answer.covered,
    imputed: answer.imputed?.join(", "),
    novel: answer.novel?.join(", "),
    ...Object.fromEntries(
      probabilities.map(([name, value]) => [`probability_${name}`, value.toFixed(6)]),
    ),
    reasons_for_class: formatReasons(
      answer.reasons?.filter(({ contribution }) => contribution >= 0),
    ),
    reasons_against_class: formatReasons(
      answer.reasons?.filter(({ contribution }) => contribution < 0),
    ),
  };
}

/** Returns the names of the columns that have any value, with `error` last. */
function listColumns(records) {
  const hasValueByName = new Map();
  for (const record of records) {
    for (const [name, value] of Object.entries(record)) {
      hasValueByName.set(name, hasValueByName.get(name) || value !== undefined);
    }
  }
  const names = [...hasValueByName.keys()].filter((name) => hasValueByName.get(name));
  return names.sort((left, right) => (left === "error") - (right === "error"));
}

/** Resolves to the `records`, their `columns`, and the `summary` of the batch. */
export async function scoreFile(modelName, file, { hasReasons, onProgress, signal }) {
  await validateTextFile(file);
  const metadata = await fetchMetadata(modelName, 0, signal);
  // JavaScript would print the class 2.0 as 2.
  const classNames = new Map(
    metadata.classes.map((value, index) => [value, metadata.class_names[index]]),
  );
  const query = { model: modelName, reasons: hasReasons ? REASON_COUNT : null };
  const { status, body } = await sendFile("POST", "classify/batch", file, {
    query,
    onProgress,
    signal,
  });
  if (status !== 200) parseResponse(status, await body.text());

  const records = [];
  let failure = "the response is incomplete";
  for await (const lines of iterateLines(body)) {
    signal.throwIfAborted();
    for (const answer of lines.map(parseJson)) {
      if (answer.summary?.rows === 0) throw new ApiError(0, { error: "it has no rows" });
      if (answer.summary)
        return { records, columns: listColumns(records), summary: answer.summary };
      if ("error" in answer && !("line" in answer)) failure = answer.error;
      else records.push({ row: records.length + 1, ...toRecord(answer, classNames) });
    }
  }
  throw new ApiError(0, { error: failure });
}
