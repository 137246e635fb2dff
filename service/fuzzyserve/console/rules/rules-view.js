// The Rules view. The service filters, sorts and counts; the address holds the filter and the page.

import { bindAddressForm } from "../common/address-form.js";
import { sendRequest } from "../common/api.js";
import {
  createBadge,
  createCallout,
  createDescriptionList,
  createEmptyState,
  createTable,
  getById,
  setChildren,
  setOptions,
  setText,
  updateChildren,
} from "../common/dom.js";
import { formatClass, formatCount, formatInteger, formatNumber } from "../common/format.js";
import { getDefinition } from "../common/glossary.js";
import {
  clampPageIndex,
  formatPageParam,
  moveToTop,
  parsePageIndex,
  renderPagination,
} from "../common/pagination.js";
import { updateRouteParams } from "../common/router.js";
import { createRuleText } from "../common/rule-text.js";
import { fetchMetadata } from "../example/example.js";
import { isNumberText } from "../example/feature-values.js";

const PAGE_SIZE = 20;
const MAX_VISIBLE_CONDITIONS = 16;
const MAX_SUGGESTIONS = 1000;
const FILTER_NAMES = ["feature", "value", "text", "class", "pinned"];
const MISSING_VALUE_TEXT = "(missing)";

const filterForm = getById("rule-filter");
const ruleList = getById("rule-list");
const totalHeading = getById("rule-total");
const revisionCaption = getById("rule-revision");
const fillForm = bindAddressForm(filterForm, (values) => {
  updateRouteParams(modelName, { ...values, page: null }, { replace: true });
});

let modelName;
let renderedPageIndex = 0;

const listSearchNames = ({ name, parts }) => parts ?? [name];

function setSuggestions(datalist, texts) {
  updateChildren(
    datalist,
    texts.map((text) => new Option(text, text)),
  );
}

function renderFilterOptions(metadata, params) {
  const { elements } = filterForm;
  const classOptions = metadata.class_names.map((name) => [name, name]);
  const searchText = params.feature?.toLowerCase() ?? "";
  const featureNames = metadata.features.flatMap(listSearchNames);
  const isKnownFeature = featureNames.includes(params.feature);
  const suggestedNames = featureNames.filter(
    (name) => isKnownFeature || name.toLowerCase().includes(searchText),
  );
  const categories = metadata.features.find(({ name }) => name === params.feature)?.categories;
  setOptions(elements.class, [["", "any"], ...classOptions], elements.class.value);
  setSuggestions(getById("rule-features"), suggestedNames.slice(0, MAX_SUGGESTIONS));
  setSuggestions(getById("rule-values"), [
    ...(categories ?? []).map(formatClass),
    MISSING_VALUE_TEXT,
  ]);
  elements.pinned.parentElement.hidden = !metadata.editable && !params.pinned;
  fillForm();
}

function createRuleCells(rule, params) {
  const phrase = params.text?.toLowerCase();
  const isHighlighted = (clause) =>
    clause.startsWith(`${params.feature} is `) ||
    Boolean(phrase && clause.toLowerCase().includes(phrase));
  const ruleText = createRuleText(
    rule.text,
    formatClass(rule.then),
    MAX_VISIBLE_CONDITIONS,
    isHighlighted,
  );
  return [
    [ruleText, rule.pinned && createBadge("pinned")],
    formatNumber(rule.weight),
    formatNumber(rule.support),
  ];
}

function createRuleTable(rules, params, kind) {
  const definitions = ["weight", "support"].map((term) => [term, getDefinition(kind, term)]);
  if (kind === "complex") definitions.push(["phase", getDefinition(kind, "phaseLabel")]);
  const rows = rules.map((rule) => createRuleCells(rule, params));
  return [
    createDescriptionList(definitions, "glossary"),
    createTable(["Rule", "Weight", "Support"], rows),
  ];
}

function formatTotal(total, isFiltered, kind) {
  const countText = formatCount(total, "rule");
  if (isFiltered) return `${countText} ${total === 1 ? "matches" : "match"}`;
  // The search lists the intercept as a rule, but a version's size does not count it.
  return kind === "additive" && total > 0 ? `${countText}, including the baseline` : countText;
}

function formatEmptyText(isFiltered, kind) {
  if (kind === "hamming") return "A Hamming model has no rules: its training records vote.";
  return isFiltered ? "No rule matches." : "This model has no rules.";
}

/** Returns the value that lowercase `text` names, or null. Without `categories` it is a number. */
function findValue(text, categories) {
  if (!categories) return isNumberText(text) ? text : null;
  return categories.map(formatClass).find((category) => category.toLowerCase() === text) ?? null;
}

/** Reads "country is Peru" or "age is 40" as a value, which also finds lists and ranges with it. */
function interpretPhrase(params, features) {
  const phrase = params.text?.trim().toLowerCase();
  if (!phrase || params.feature) return params;
  for (const feature of features) {
    for (const name of listSearchNames(feature)) {
      const prefix = `${name} is `.toLowerCase();
      if (!phrase.startsWith(prefix)) continue;
      const value = findValue(phrase.slice(prefix.length), feature.categories);
      if (value) return { ...params, text: null, feature: name, value };
    }
  }
  return params;
}

function fetchPage(params, pageIndex, signal) {
  const query = Object.fromEntries([...FILTER_NAMES, "sort"].map((name) => [name, params[name]]));
  if (query.value === MISSING_VALUE_TEXT) query.value = "";
  Object.assign(query, { model: modelName, offset: pageIndex * PAGE_SIZE, limit: PAGE_SIZE });
  return sendRequest("GET", "rules/search", { query, signal });
}

async function renderRules(model, params, signal) {
  const requestedIndex = parsePageIndex(params.page);
  let page = await fetchPage(params, requestedIndex, signal);
  const pageIndex = clampPageIndex(requestedIndex, PAGE_SIZE, page.total);
  if (pageIndex !== requestedIndex) page = await fetchPage(params, pageIndex, signal);

  const { rules, total, version, revision } = page;
  const isFiltered = FILTER_NAMES.some((name) => params[name]);
  setText(totalHeading, formatTotal(total, isFiltered, model?.kind));
  setText(revisionCaption, `Version ${version}, revision ${formatInteger(revision)}`);
  updateChildren(
    ruleList,
    rules.length
      ? createRuleTable(rules, params, model?.kind)
      : createEmptyState(formatEmptyText(isFiltered, model?.kind)),
  );
  renderPagination(getById("rule-pager"), {
    noun: "Rules",
    pageIndex,
    pageSize: PAGE_SIZE,
    total,
    onSelect: (index) => updateRouteParams(modelName, { page: formatPageParam(index) }),
  });
  if (pageIndex !== renderedPageIndex && !filterForm.contains(document.activeElement)) {
    moveToTop(totalHeading);
  }
  renderedPageIndex = pageIndex;
}

export const rulesView = {
  needsAdmin: true,
  async load(context, signal) {
    modelName = context.modelName;
    const metadata = await fetchMetadata(modelName, MAX_SUGGESTIONS, signal);
    renderFilterOptions(metadata, context.params);
    try {
      await renderRules(context.model, interpretPhrase(context.params, metadata.features), signal);
    } catch (error) {
      if (error.status !== 422) throw error;
      for (const node of [totalHeading, revisionCaption, getById("rule-pager")]) setChildren(node);
      const isFeatureAbsent = !context.params.feature && context.params.value;
      const message = isFeatureAbsent ? "Choose the feature that has this value." : error.message;
      updateChildren(ruleList, createCallout("warning", message));
    }
  },
};
