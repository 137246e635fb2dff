// A valid policy in words.

import { DEFAULT_RULE_NAME } from "../answer/policy-basis.js";
import { createBadge, createElement, createHint, createName } from "../common/dom.js";
import { formatFieldCondition, formatProbabilityCondition } from "../common/policy-text.js";
import { createTruncatedList } from "../common/truncated-list.js";

const MAX_VISIBLE_RULES = 20;

function formatConditions(rule) {
  const fieldTexts = Object.entries(rule.if ?? {}).map(
    ([name, condition]) => `${name} is ${formatFieldCondition(condition)}`,
  );
  const probabilityTexts = Object.entries(rule.probability ?? {}).map(
    ([name, condition]) => `the probability of ${name} is ${formatProbabilityCondition(condition)}`,
  );
  return `If ${[...fieldTexts, ...probabilityTexts].join(" and ")}`;
}

/** `decidingName` is the rule that decided the example, if any. */
export function createPolicyOutline(policy, decidingName) {
  function createItem(name, conditionText, decision) {
    const hasDecided = name === decidingName;
    return createElement(
      "li",
      { class: hasDecided && "deciding" },
      createElement(
        "p",
        { class: "hint" },
        createName(name),
        " ",
        hasDecided && createBadge("decides the example", "success"),
      ),
      createElement(
        "p",
        {},
        createName(conditionText),
        ": ",
        createElement("strong", {}, createName(decision)),
      ),
    );
  }

  const createRuleItem = (rule) => createItem(rule.name, formatConditions(rule), rule.then);
  return [
    createElement("h2", {}, "In words"),
    createHint("The first rule that matches decides."),
    createElement(
      "ol",
      { class: "policy-rules" },
      createTruncatedList(policy.rules ?? [], MAX_VISIBLE_RULES, createRuleItem, "li"),
      createItem(DEFAULT_RULE_NAME, "Otherwise", policy.default ?? "the model's class"),
    ),
    policy.immutable?.length > 0 &&
      createHint("A counterfactual never changes ", createName(policy.immutable.join(", ")), "."),
  ];
}
