// Compares a file with the live version that it would replace, without storing it.

import { getModelPath, parseResponse, sendFile } from "../common/api.js";
import {
  createCallout,
  createDescriptionList,
  createElement,
  createHint,
  createName,
} from "../common/dom.js";
import { formatClass } from "../common/format.js";
import { createTruncatedList } from "../common/truncated-list.js";

const MAX_VISIBLE_NAMES = 8;
const LIST_HEADINGS = {
  removed_inputs: "Inputs it lacks",
  added_inputs: "Inputs it adds",
  removed_classes: "Classes it lacks",
  added_classes: "Classes it adds",
};
// These problems repeat the lists.
const LISTED_PROBLEM_PATTERN = /^it (adds|lacks) the (inputs|classes) /;

export async function sendModelFile(modelName, file, options) {
  const { status, body } = await sendFile("PUT", getModelPath(modelName), file, options);
  return parseResponse(status, await body.text());
}

export function fetchPreview(modelName, file, signal) {
  return sendModelFile(modelName, file, { query: { dry_run: true }, signal });
}

export function createPreview(preview, modelName, activeVersion) {
  const createTags = (values) =>
    createElement(
      "div",
      { class: "tag-list" },
      createTruncatedList(values.map(formatClass), MAX_VISIBLE_NAMES, createName),
    );
  const lists = Object.entries(LIST_HEADINGS)
    .filter(([key]) => preview[key].length)
    .map(([key, heading]) => [heading, createTags(preview[key])]);
  const otherProblems = preview.problems.filter((text) => !LISTED_PROBLEM_PATTERN.test(text));
  if (otherProblems.length) lists.push(["Differences", otherProblems.join("; ")]);
  const liveText = `version ${activeVersion} of ${modelName}, which is live`;
  return [
    preview.problems.length
      ? createCallout(
          "warning",
          `This file does not fit the callers of ${liveText}. `,
          "If it is another model, give it another name.",
        )
      : createHint(`It takes the same inputs as ${liveText}.`),
    lists.length > 0 && createDescriptionList(lists, "facts"),
  ];
}
