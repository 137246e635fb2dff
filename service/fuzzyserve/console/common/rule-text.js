// Marks up the text of a rule. A highlighted condition that truncation would hide moves first.

import { createElement } from "./dom.js";
import { createTruncatedList } from "./truncated-list.js";

function splitRuleText(ruleText, className) {
  // Prefer the exact suffix, because `className` itself can contain " THEN ".
  const suffix = ` THEN ${className}`;
  const thenIndex = ruleText.endsWith(suffix)
    ? ruleText.length - suffix.length
    : ruleText.lastIndexOf(" THEN ");
  return {
    conditions: ruleText.slice("IF ".length, thenIndex).split(" AND "),
    consequent: ruleText.slice(thenIndex + " THEN ".length),
  };
}

/** `isHighlighted` takes the text of a clause. */
export function createRuleText(ruleText, className, maxConditions, isHighlighted = () => false) {
  function createClause(keyword, text, separator) {
    return createElement(
      "span",
      { class: "clause" },
      createElement("b", {}, keyword),
      " ",
      createElement("bdi", { class: isHighlighted(text) && "highlight" }, text),
      separator,
    );
  }

  const { conditions, consequent } = splitRuleText(ruleText, className);
  const isMoved = (text, index) => index >= maxConditions && isHighlighted(text);
  const orderedConditions = [
    ...conditions.filter(isMoved),
    ...conditions.filter((text, index) => !isMoved(text, index)),
  ];
  const createCondition = (text, index) => createClause(index === 0 ? "IF" : "AND", text, " ");
  return createElement(
    "p",
    { class: "rule" },
    createTruncatedList(orderedConditions, maxConditions, createCondition),
    createClause("THEN", consequent),
  );
}
