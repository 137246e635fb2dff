// One page of the example's fields, with their membership curves and the rule's conditions.

import { sendRequest } from "../common/api.js";
import { createElement, getById, setChildren } from "../common/dom.js";
import { serializeJson } from "../common/json.js";
import { clampPageIndex, moveToTop, renderPagination } from "../common/pagination.js";
import { createFeatureField } from "./feature-field.js";

const PAGE_SIZE = 16;

const filterToolbar = getById("feature-tools");
const searchInput = getById("feature-search");
const inRuleCheckbox = getById("in-rule");

export class FieldList {
  #onEdit;
  #onPageChange;
  #versionKey;
  #modelName;
  #curvesByName = new Map();
  #entries = []; // Each has a `feature`, its `signature` and its `field`.
  #pageIndex = 0;

  /** `onEdit` gets a feature and its new text. `onPageChange` must call `renderPage`. */
  constructor(onEdit, onPageChange) {
    this.#onEdit = onEdit;
    this.#onPageChange = onPageChange;
    filterToolbar.oninput = () => this.#setPageIndex(0);
  }

  #setPageIndex(pageIndex) {
    this.#pageIndex = pageIndex;
    this.#onPageChange();
  }

  /** Discards what belongs to another model or version. */
  #bindExample({ metadata: { model, version }, fields }) {
    filterToolbar.hidden = fields.length <= PAGE_SIZE;
    if (model !== this.#modelName || filterToolbar.hidden) {
      searchInput.value = "";
      inRuleCheckbox.checked = false;
      this.#pageIndex = 0;
    }
    const versionKey = `${version} ${model}`;
    if (versionKey !== this.#versionKey) {
      this.#curvesByName = new Map();
      this.#entries = [];
    }
    this.#modelName = model;
    this.#versionKey = versionKey;
  }

  /** Returns the membership curves of `features`, or the conditions of `ruleId` if it is set. */
  async #fetchCurves(features, ruleId, signal) {
    const names = features.filter(({ type }) => type === "continuous").map(({ name }) => name);
    if (!ruleId && !names.length) return [];
    const body = JSON.stringify({ features: names, rule: ruleId });
    try {
      const query = { model: this.#modelName };
      return (await sendRequest("POST", "sketch", { query, body, signal })).shapes;
    } catch (error) {
      if (error.status === 422) return []; // The version has changed, so the view is loaded again.
      throw error;
    }
  }

  async #fetchConditions(features, prediction, signal) {
    const ruleId = prediction?.rule?.id;
    const conditions = ruleId ? await this.#fetchCurves(features, ruleId, signal) : [];
    return new Map(conditions.map((condition) => [condition.feature, condition]));
  }

  async #loadCurves(features, signal) {
    const uncached = features.filter(({ name }) => !this.#curvesByName.has(name));
    const curves = await this.#fetchCurves(uncached, null, signal);
    const groups = Map.groupBy(curves, (curve) => curve.feature);
    for (const { name } of uncached) this.#curvesByName.set(name, groups.get(name) ?? []);
  }

  async #filterFeatures(features, prediction, signal) {
    const searchText = searchInput.value.toLowerCase();
    const matches = features.filter(({ name }) => name.toLowerCase().includes(searchText));
    if (!inRuleCheckbox.checked || !prediction?.rule?.id) return matches;
    const conditions = await this.#fetchConditions([], prediction, signal);
    return matches.filter(({ name, parts }) =>
      (parts ?? [name]).some((part) => conditions.has(part)),
    );
  }

  /** Reuses a field that is unchanged or focused, since a new one would reset the caret. */
  #getEntry(example, feature) {
    const signature = serializeJson(feature);
    const entry = this.#entries.find((item) => item.feature.name === feature.name);
    const isFocused = entry?.field.node.contains(document.activeElement);
    if (entry && (entry.signature === signature || isFocused)) return entry;
    const curves = this.#curvesByName.get(feature.name);
    const field = createFeatureField(feature, curves, (text) => this.#onEdit(feature, text));
    field.renderText(example.getText(feature));
    return { feature, signature, field };
  }

  #renderFields(example, features) {
    const entries = features.map((feature) => this.#getEntry(example, feature));
    const previousEntries = this.#entries;
    this.#entries = entries;
    const hasSameNames =
      entries.length > 0 &&
      entries.length === previousEntries.length &&
      entries.every(({ feature }, index) => feature.name === previousEntries[index].feature.name);
    if (!hasSameNames) {
      const nodes = entries.map(({ field }) => field.node);
      setChildren(
        getById("fields"),
        nodes,
        !nodes.length && createElement("p", { class: "empty-state" }, "No feature matches."),
      );
      return;
    }
    for (const [index, entry] of entries.entries()) {
      if (entry !== previousEntries[index])
        previousEntries[index].field.node.replaceWith(entry.field.node);
    }
  }

  /** Shows the values of `example` after they were set by anything but the fields. */
  renderValues(example) {
    for (const { feature, field } of this.#entries) field.renderText(example.getText(feature));
  }

  /** `prediction` is null if the example was not classified. */
  async renderPage(example, prediction, invalidFeature, signal) {
    this.#bindExample(example);
    const matches = await this.#filterFeatures(example.fields, prediction, signal);
    const pageIndex = clampPageIndex(this.#pageIndex, PAGE_SIZE, matches.length);
    const page = matches.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
    await this.#loadCurves(page, signal);
    this.#renderFields(example, page);
    renderPagination(getById("feature-pager"), {
      noun: "Features",
      pageIndex,
      pageSize: PAGE_SIZE,
      total: matches.length,
      onSelect: (index) => {
        moveToTop(getById("example-heading"));
        this.#setPageIndex(index);
      },
    });
    const annotations = {
      conditions: await this.#fetchConditions(page, prediction, signal),
      failedConditions: new Set(prediction?.rule?.failed),
      novelFeatures: new Set(prediction?.novel),
      invalidFeature,
    };
    for (const { field } of this.#entries) field.renderAnnotations(annotations);
  }
}
