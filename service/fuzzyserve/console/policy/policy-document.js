// The text of a policy in the editor.

import { parseJson, serializeJson } from "../common/json.js";

const READ_ONLY_KEYS = ["revision", "created", "history"];

function formatRule(rule) {
  const members = Object.entries(rule).map(([key, value]) => `"${key}": ${serializeJson(value)}`);
  return `    {${members.join(",\n     ")}}`;
}

function formatMember([key, value]) {
  const hasRules = key === "rules" && value.length > 0;
  const text = hasRules ? `[\n${value.map(formatRule).join(",\n")}\n  ]` : serializeJson(value);
  return `  "${key}": ${text}`;
}

/** Formats a stored policy with each key of a rule on one line. */
export function formatPolicy(policy) {
  const entries = Object.entries(policy).filter(([key]) => !READ_ONLY_KEYS.includes(key));
  return `{\n${entries.map(formatMember).join(",\n")}\n}\n`;
}

/** Returns a valid policy from which to start. */
export function createStarterPolicy(classNames) {
  const rules = classNames.slice(0, 1).map((name) => ({
    name: "likely",
    probability: { [name]: { gte: 0.5 } },
    then: "review",
  }));
  return { rules, default: "accept" };
}

/** Throws an error that names the line of a syntax error, which the service would not know. */
export function parsePolicyText(text) {
  try {
    return parseJson(text);
  } catch (error) {
    throw new Error(`This is not valid JSON: ${error.message}`);
  }
}

/** `policy` may be null, or JSON that the service has not validated. */
export function listFieldNames(policy) {
  const rules = Array.isArray(policy?.rules) ? policy.rules : [];
  return [...new Set(rules.flatMap((rule) => Object.keys(rule?.if ?? {})))];
}
