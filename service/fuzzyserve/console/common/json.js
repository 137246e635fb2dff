// JSON without precision loss, because classes and categories can be 64-bit integers.

function reviveBigInt(_key, value, context) {
  const isUnsafeInteger = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isUnsafeInteger && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

export function parseJson(text) {
  // A reviver is slow, and integers with fewer than 16 digits are always safe.
  return JSON.parse(text, /\d{16}/.test(text) ? reviveBigInt : undefined);
}

export function serializeScalar(scalar) {
  return typeof scalar === "bigint" ? String(scalar) : JSON.stringify(scalar);
}

/** Returns `value` as JSON on one line. Unlike `JSON.stringify`, it accepts a BigInt. */
export function serializeJson(value) {
  if (Array.isArray(value)) return `[${value.map(serializeJson).join(", ")}]`;
  if (value === null || typeof value !== "object") return serializeScalar(value);
  const members = Object.entries(value).map(
    ([key, member]) => `${serializeScalar(key)}: ${serializeJson(member)}`,
  );
  return `{${members.join(", ")}}`;
}
