// Display formatting of numbers and classes.

import { serializeScalar } from "./json.js";

const THREE_DIGIT_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });
const MAX_FLOAT_DIGITS = 17;

export const NO_DATA = "–";

export const formatDate = (time) => DATE_FORMAT.format(new Date(time));

export const formatInteger = (value) => Math.round(value).toLocaleString("en");

export function formatCount(count, noun) {
  const text = Number.isInteger(count) ? formatInteger(count) : formatNumber(count);
  return `${text} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatNumber(value) {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-4 || magnitude >= 1e15)) return value.toExponential(1);
  return magnitude >= 1000 ? formatInteger(value) : THREE_DIGIT_FORMAT.format(value);
}

/** Formats a contribution or a difference with its sign. */
export function formatSigned(value, fractionDigits = 2) {
  const magnitude = Math.abs(value);
  const isTiny = magnitude > 0 && magnitude < 0.5 * 10 ** -fractionDigits;
  const text = isTiny ? magnitude.toPrecision(1) : magnitude.toFixed(fractionDigits);
  return `${value < 0 ? "−" : "+"}${text}`;
}

/** Keeps the digits of a configured `fraction`, without the error of the multiplication. */
export const toPercentage = (fraction) => Number((100 * fraction).toPrecision(12));

/** Returns "0%" or "100%" only if `fraction` is exactly 0 or 1. */
export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.001) return "<0.1%";
  if (fraction > 0.999 && fraction < 1) return ">99.9%";
  return `${Number((100 * fraction).toFixed(1))}%`;
}

export function formatNamedCounts(counts) {
  return Object.entries(counts)
    .map(([name, count]) => `${name}\u00a0${formatInteger(count)}`)
    .join(" · ");
}

/** Formats a class as it appears in rule text. */
export function formatClass(value) {
  return typeof value === "string" ? value : serializeScalar(value);
}

const getExponent = (value) => Math.floor(Math.log10(Math.abs(value)));

/** Rounds to three digits of `rangeWidth`, so 1,700,000,050 in a narrow range is not 1.7e9. */
export function roundToRange(value, rangeWidth) {
  const precision = getExponent(value) - getExponent(rangeWidth) + 3;
  return precision >= 1 ? Number(value.toPrecision(Math.min(precision, MAX_FLOAT_DIGITS))) : 0;
}
