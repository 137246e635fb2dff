// The Model view: feature importances, each feature's curve, and the interactions.

import { createBarChart } from "../charts/bar-chart.js";
import { bindAddressForm } from "../common/address-form.js";
import { sendRequest } from "../common/api.js";
import {
  createButton,
  createElement,
  createEmptyState,
  createHint,
  getById,
  setOptions,
  setText,
  updateChildren,
} from "../common/dom.js";
import { formatCount, formatInteger, formatPercent } from "../common/format.js";
import {
  clampPageIndex,
  formatPageParam,
  moveToTop,
  parsePageIndex,
  renderPagination,
} from "../common/pagination.js";
import { updateRouteParams } from "../common/router.js";
import { fetchMetadata } from "../example/example.js";
import { createEffectCard } from "./effect-card.js";

const PAGE_SIZE = 9;
const MAX_VISIBLE_IMPORTANCES = 16;
const INTERACTION_PAGE_SIZE = 6;
const MAX_INTERACTION_PAGES = 16;
const CURVE_HELP = {
  log_odds:
    "The log-odds that each value adds to a class. " +
    "Histograms and counts show the training examples.",
  probability:
    "A class's probability for a typical example in which only this feature changes. " +
    "Histograms and counts show a sample of the training examples.",
};
const INTERACTION_HELP = {
  log_odds:
    "The log-odds that a combination adds to the effects above. Hatched cells had no examples.",
  probability: "The same probability as two of the most important features change.",
};
const INTERACTION_SECTIONS = [
  { id: "pairs", size: 2, heading: "Pairs of features" },
  { id: "triples", size: 3, heading: "Combinations of three" },
];

const filterForm = getById("model-filter");
const fillForm = bindAddressForm(filterForm, (values) => {
  updateRouteParams(modelName, { ...values, page: null }, { replace: true });
});

let modelName;

function renderImportances(inputs) {
  const areAllSmall = inputs[0].importance < 0.01;
  const bars = inputs.map(({ name, importance }) => ({
    label: name,
    value: importance,
    valueText: areAllSmall ? `${(100 * importance).toFixed(3)}%` : formatPercent(importance),
  }));
  updateChildren(
    getById("importances"),
    createElement("h2", {}, "Feature importance"),
    createHint(`How much the answers depend on each of ${formatCount(bars.length, "input")}.`),
    createBarChart(bars, { maxBars: MAX_VISIBLE_IMPORTANCES }),
  );
}

async function renderCurves(featureNames, params, query, signal) {
  const searchText = params.search?.toLowerCase() ?? "";
  const matches = featureNames.filter((name) => name.toLowerCase().includes(searchText));
  const pageIndex = clampPageIndex(parsePageIndex(params.page), PAGE_SIZE, matches.length);
  const feature = matches.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
  const effects =
    feature.length > 0 &&
    (await sendRequest("GET", "effects/features", { query: { ...query, feature }, signal }));

  function createCard(name) {
    const grid = effects.grids.find(({ features }) => features[0] === name);
    return grid
      ? createEffectCard(grid, effects.measure)
      : createEmptyState(`${name} has no effect of its own.`);
  }

  if (effects) setText(getById("curves-help"), CURVE_HELP[effects.measure]);
  updateChildren(
    getById("curves"),
    effects ? feature.map(createCard) : createEmptyState("No feature matches."),
  );
  renderPagination(getById("curve-pager"), {
    noun: "Features",
    pageIndex,
    pageSize: PAGE_SIZE,
    total: matches.length,
    onSelect(index) {
      moveToTop(getById("curves-heading"));
      updateRouteParams(modelName, { page: formatPageParam(index) });
    },
  });
}

/** The address's parameter `id` is the number of pages that the section shows. */
async function renderInteractions({ id, size, heading }, params, query, signal) {
  const pageCount = Math.min(1 + parsePageIndex(params[id]), MAX_INTERACTION_PAGES);
  const limit = pageCount * INTERACTION_PAGE_SIZE;
  const options = { query: { ...query, size, limit }, signal };
  const { grids, measure, total } = await sendRequest("GET", "effects/interactions", options);
  const showMore = () => updateRouteParams(modelName, { [id]: pageCount + 1 }, { replace: true });
  const hasMore = total > limit && grids.length === limit && pageCount < MAX_INTERACTION_PAGES;
  getById(id).hidden = !grids.length;
  updateChildren(
    getById(id),
    createElement(
      "div",
      {},
      createElement("h2", {}, heading),
      createHint(INTERACTION_HELP[measure]),
    ),
    createElement(
      "div",
      { class: "chart-grid" },
      grids.map((grid) => createEffectCard(grid, measure)),
    ),
    total > grids.length &&
      createElement(
        "div",
        { class: "pagination" },
        createHint(`The strongest ${grids.length} of ${formatInteger(total)}`),
        hasMore && createButton("Show more", showMore, { "data-key": "more" }),
      ),
  );
}

export const modelView = {
  needsAdmin: true,
  async load(context, signal) {
    const { params } = context;
    modelName = context.modelName;
    const [metadata, { inputs }] = await Promise.all([
      fetchMetadata(modelName, 0, signal),
      sendRequest("GET", "profile", { query: { model: modelName }, signal }),
    ]);
    const classNames = metadata.class_names;
    const partsByInput = new Map(metadata.features.map(({ name, parts }) => [name, parts]));
    const featureNames = inputs.flatMap(({ name }) => partsByInput.get(name) ?? [name]);
    const query = {
      model: modelName,
      class: classNames.includes(params.class) ? params.class : null,
    };
    const defaultText = classNames.length === 2 ? classNames[1] : "most affected";
    const otherNames = classNames.length === 2 ? classNames.slice(0, 1) : classNames;
    const classSelect = filterForm.elements.class;
    setOptions(
      classSelect,
      [["", defaultText], ...otherNames.map((name) => [name, name])],
      classSelect.value,
    );
    fillForm();
    renderImportances(inputs);
    await Promise.all([
      renderCurves(featureNames, params, query, signal),
      ...INTERACTION_SECTIONS.map((section) => renderInteractions(section, params, query, signal)),
    ]);
  },
};
