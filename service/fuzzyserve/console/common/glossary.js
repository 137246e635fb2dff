// Definitions of the terms in rules and answers. Some depend on the kind of model.

const MATCHING = "How well the example meets its conditions, from 0 to 1.";
const SUPPORT = "The training examples behind it, each counted by how well it matches.";

const TERMS_BY_KIND = {
  rules: {
    weight: "How reliably it gives the right class, from 0 to 1.",
    matching: MATCHING,
    support: `${SUPPORT} A written rule has 0.`,
    covered: "a rule fires for this example",
    uncovered: "no rule fires for this example, so only a fallback can answer",
  },
  additive: {
    weight:
      "The log-odds that it adds, when fully met, to the class that it favors most over the " +
      "class that it favors next.",
    answerWeight:
      "The log-odds that it adds, when fully met, to this answer's class over this answer's " +
      "runner-up. With more than two classes, Rules can list it with another class and weight.",
    matching: MATCHING,
    support: SUPPORT,
    covered: "rules fire for this example",
    uncovered: "no rule fires for this example",
  },
  complex: {
    weight: "A factor on its support. It is 1 unless the rule was edited.",
    matching: MATCHING,
    support: "The training examples of its class behind it.",
    phase:
      "The angle of its vote, in radians. It is 0 if the example fits all its phase labels, " +
      "which say how far a value lies from the mean.",
    phaseLabel: "How far a value lies from its mean in training, and from the mean of its row.",
    covered: "the example meets every condition of the strongest rule",
    uncovered: "the example fails a condition of the strongest rule",
  },
  hamming: {
    covered: "there are training records within the radius",
    uncovered: "no training record is within the radius",
  },
};

export function getDefinition(kind, term) {
  return (TERMS_BY_KIND[kind] ?? TERMS_BY_KIND.rules)[term];
}
