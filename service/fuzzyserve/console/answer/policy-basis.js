// What the policy read to reach a decision. Only the admin token shows the operands.

import { auth, fetchOptional, getModelPath } from "../common/api.js";

export const DEFAULT_RULE_NAME = "default";

let cached = { key: null };

/**
 * Returns `fields` and `classes`, each with a `name` and its `condition`, or null for that if it is
 * unknown. A class also has its `operators`. For the default, they are the classes of all rules.
 */
export function getPolicyBasis(policy, ruleName) {
  const rules = policy.rules ?? [];
  if (ruleName === DEFAULT_RULE_NAME) {
    const names = new Set(rules.flatMap((rule) => Object.keys(rule.probability ?? {})));
    return { fields: [], classes: [...names].map((name) => ({ name, operators: [] })) };
  }
  const rule = rules.find(({ name }) => name === ruleName);
  return {
    fields: Object.entries(rule?.if ?? {}).map(([name, condition]) => ({ name, condition })),
    classes: Object.entries(rule?.probability ?? {}).map(([name, condition]) => ({
      name,
      condition,
      operators: Object.keys(condition),
    })),
  };
}

async function requestPolicyBasis(prediction, signal) {
  const { model, decided_by: name, policy_revision: revision } = prediction;
  if (auth.isAdmin) {
    const policy = await fetchOptional(getModelPath(model, "/policy"), {
      query: { revision },
      signal,
    });
    return policy && getPolicyBasis(policy, name);
  }
  const outline = await fetchOptional("policy/rule", { query: { model, name }, signal });
  if (outline?.policy_revision !== revision) return null;
  return {
    fields: outline.fields.map((field) => ({ name: field })),
    classes: Object.entries(outline.probability).map(([key, operators]) => ({
      name: key,
      operators,
    })),
  };
}

/** Resolves to null without a policy, or if its revision is not available. */
export async function fetchPolicyBasis(prediction, signal) {
  if (!prediction.decided_by) return null;
  const { model, version, decided_by: name, policy_revision: revision } = prediction;
  const key = JSON.stringify([model, version, name, revision, auth.isAdmin]);
  if (cached.key === key) return cached.basis;
  try {
    cached = { key, basis: await requestPolicyBasis(prediction, signal) };
    return cached.basis;
  } catch (error) {
    // Reading a policy needs Redis, and the answer is valid without it.
    if (error.isTransient) return null;
    throw error;
  }
}
