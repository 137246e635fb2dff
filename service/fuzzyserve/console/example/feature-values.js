// Converts between feature values and input text. Empty text is a missing value.

import { roundToRange } from "../common/format.js";
import { parseJson, serializeScalar } from "../common/json.js";

const NUMBER_PATTERN = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const JSON_BOOLEAN_OR_NUMBER_PATTERN = /^(true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?)$/;
const JSON_STRING_PATTERN = /^"([^"\\\u0000-\u001f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"$/;
const NEEDS_QUOTES_PATTERN = /^$|^["\s]|\s$|\p{Cc}/u;

export const isNumberText = (text) => NUMBER_PATTERN.test(text);

const isString = (value) => typeof value === "string";

function hasOnlyStringCategories(feature) {
  // Cached, because a feature can have thousands of categories.
  feature.isStringOnly ??= feature.categories?.length > 0 && feature.categories.every(isString);
  return feature.isStringOnly;
}

/** Whether unquoted `text`, such as 7 or true, is a non-string value for `feature`. */
function isNonStringLiteral(feature, text) {
  return !hasOnlyStringCategories(feature) && JSON_BOOLEAN_OR_NUMBER_PATTERN.test(text);
}

/** Quotes strings that would otherwise be invisible or parse as a different value. */
export function formatValue(feature, value) {
  if (value === null) return "";
  if (!isString(value)) return serializeScalar(value);
  const needsQuotes = NEEDS_QUOTES_PATTERN.test(value) || isNonStringLiteral(feature, value);
  return needsQuotes ? serializeScalar(value) : value;
}

/** Returns an invalid number as a string, so that the service reports the validation error. */
export function parseValue(feature, inputText) {
  const text = inputText.trim();
  if (!text) return null;
  if (JSON_STRING_PATTERN.test(text)) return parseJson(text);
  if (!feature.categories) {
    const number = Number(text);
    return isNumberText(text) && Number.isFinite(number) ? number : text;
  }
  const value = isNonStringLiteral(feature, text) ? parseJson(text) : text;
  return Math.abs(Number(value)) === Infinity ? text : value;
}

export function formatTypicalValue(feature) {
  const { typical, low, high } = feature;
  if (high > low && typical && !Number.isInteger(typical)) {
    const rangeWidth = Math.min(high - low, Math.abs(typical));
    return formatValue(feature, roundToRange(typical, rangeWidth));
  }
  return formatValue(feature, typical);
}
