// Matches classes to the keys of a prediction's `probabilities`.

import { formatClass } from "../common/format.js";

/** Returns [className, probability] pairs, the most probable first. */
export function rankClasses({ probabilities }) {
  return Object.entries(probabilities).sort((left, right) => right[1] - left[1]);
}

/** Returns the key for a class as a policy or JSON spells it, such as "2.0" for 2, or undefined. */
export function findClassName({ probabilities }, text) {
  const names = Object.keys(probabilities);
  const normalize = (name) => name.trim().toLowerCase();
  return (
    names.find((name) => name === text) ??
    names.find((name) => normalize(name) === normalize(text) || Number(name) === Number(text))
  );
}

/** Returns the name of the predicted class, or null if there is none. */
export function getPredictedName(prediction) {
  if (prediction.class === null) return null;
  const text = formatClass(prediction.class);
  return findClassName(prediction, text) ?? text;
}

/** A recorded prediction does not name its kind of model, but each kind has keys of its own. */
export function inferModelKind(prediction) {
  if (prediction.neighbourhood) return "hamming";
  if ("baseline" in prediction) return "additive";
  return prediction.rule?.phase === undefined ? "rules" : "complex";
}
