// Names the fields that a policy reads and the model does not, since every request must send them.

import { createCallout, createName } from "../common/dom.js";
import { createTruncatedList } from "../common/truncated-list.js";
import { listFieldNames } from "./policy-document.js";

const MAX_VISIBLE_NAMES = 8;

function createNameList(names) {
  const createItem = (name, index) => {
    const item = new DocumentFragment();
    item.append(index ? ", “" : "“", createName(name), "”");
    return item;
  };
  return createTruncatedList(names, MAX_VISIBLE_NAMES, createItem);
}

/** `storedPolicy` is the policy that is in force, or null. */
export function createExtraFieldCallouts(example, policy, storedPolicy) {
  const inputNames = new Set(example.features.map(({ name }) => name));
  const storedNames = new Set(listFieldNames(storedPolicy));
  const { added, kept } = Object.groupBy(
    listFieldNames(policy).filter((name) => !inputNames.has(name)),
    (name) => (storedNames.has(name) ? "kept" : "added"),
  );
  return [
    added &&
      createCallout(
        "warning",
        "Neither the model nor a saved policy reads ",
        createNameList(added),
        ". Check the spelling: once you save, every request must send ",
        added.length > 1 ? "these fields" : "this field",
        ", or it is rejected with 422.",
      ),
    kept &&
      createCallout(
        "",
        "Besides the model's inputs, every request must still send ",
        createNameList(kept),
        ".",
      ),
  ];
}
