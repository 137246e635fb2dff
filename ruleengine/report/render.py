"""Renders the report's template. Autoescaping keeps user-supplied text from becoming markup."""

from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from ruleengine.core.features import CategoricalFeature, ContinuousFeature
from ruleengine.core.model import Model
from ruleengine.core.scalars import format_scalar
from ruleengine.model_selection.evaluation import Evaluation
from ruleengine.report.effects import find_grid_builder
from ruleengine.report.grid_plots import plot_score_grid
from ruleengine.report.plots import plot_map_rule_counts, plot_membership_functions
from ruleengine.report.statistics import ReportStatistics
from ruleengine.rules.model import RuleBase
from ruleengine.rules.training.fusion import ANTECEDENT_KINDS, MapDiagnostics

_MAX_PLOTS = 48
_MAX_TABLE_PLOTS = 120
_MAX_IMPORTANCES = 30
_MAX_CLASSES = 30
_MAX_CATEGORIES = 20
_TOP_RULE_COUNT = 20


def render_report(
    model: Model, statistics: ReportStatistics, model_name: str, data_names: list[str]
) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        integer="{:,.0f}".format, percentage=_format_percentage, scalar=format_scalar
    )
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    features = model.manifest.features
    continuous_features: list[ContinuousFeature] = []
    rule_summary = map_summary = None
    if isinstance(model, RuleBase):
        continuous_features = [
            feature for feature in features if isinstance(feature, ContinuousFeature)
        ]
        rule_summary = _summarize_rules(model, statistics)
        map_summary = _summarize_map_tasks(model, statistics)
    return template.render(
        model_name=model_name,
        data_names=data_names,
        size_stats=model.get_size_stats(),
        evaluation=statistics.evaluation,
        confusion_rows=_build_confusion_rows(statistics.evaluation),
        importances=_list_importances(model),
        feature_count=len(features),
        table_summary=_summarize_tables(model),
        rule_summary=rule_summary,
        map_summary=map_summary,
        plots=[
            (feature, plot_membership_functions(feature, statistics.histograms[feature.name]))
            for feature in continuous_features[:_MAX_PLOTS]
        ],
        continuous_count=len(continuous_features),
        categorical_features=[
            feature for feature in features if isinstance(feature, CategoricalFeature)
        ],
        max_categories=_MAX_CATEGORIES,
    )


def _format_percentage(numerator: float, denominator: float = 1.0) -> str:
    return f"{numerator / denominator:.1%}" if denominator else "n/a"


def _build_confusion_rows(evaluation: Evaluation) -> list[tuple[Any, list[int]]]:
    """Return the scores and the confusion matrix row of each of the most frequent classes."""
    order = np.argsort([-scores.support for scores in evaluation.classes], kind="stable")
    class_indices = sorted(order[:_MAX_CLASSES].tolist())
    rows: list[tuple[Any, list[int]]] = []
    for true_index in class_indices:
        counts = [evaluation.confusion[true_index][index] for index in class_indices]
        rows.append((evaluation.classes[true_index], counts))
    return rows


def _list_importances(model: Model) -> list[tuple[str, float]]:
    importances = model.compute_feature_importances()
    order = np.argsort(-importances, kind="stable")[:_MAX_IMPORTANCES]
    return [(model.manifest.feature_names[index], importances[index]) for index in order]


def _summarize_tables(model: Model) -> dict[str, Any] | None:
    build_grids = find_grid_builder(model)
    if build_grids is None:
        return None
    grids, table_count = build_grids(model, _MAX_TABLE_PLOTS, None, None)
    class_names = list(map(format_scalar, model.manifest.classes))
    plots = [
        (grid, plot_score_grid(grid, [class_names[index] for index in grid.class_indices]))
        for grid in grids
    ]
    return {"plots": plots, "table_count": table_count, "class_names": class_names}


def _summarize_rules(model: RuleBase, statistics: ReportStatistics) -> dict[str, Any]:
    win_counts = statistics.win_counts
    winner_entries = np.flatnonzero(win_counts)
    order = np.argsort(-win_counts[winner_entries], kind="stable")
    top_entries = winner_entries[order[:_TOP_RULE_COUNT]]
    top_rules = zip(
        model.decode_rules(top_entries),
        win_counts[top_entries],
        statistics.correct_counts[top_entries],
        strict=True,
    )
    return {
        "rule_count": len(win_counts),
        "winner_count": len(winner_entries),
        "top_rules": [
            (model.format_rule(rule), rule.consequent, rule.weight, win_count, correct_count)
            for rule, win_count, correct_count in top_rules
        ],
    }


def _summarize_map_tasks(model: RuleBase, statistics: ReportStatistics) -> dict[str, Any] | None:
    diagnostics = MapDiagnostics.from_manifest(model.manifest)
    if diagnostics is None:
        return None
    kinds = diagnostics.decode_kinds(model.table.packed_antecedents)
    kind_rows = []
    if kinds is not None:
        for kind_index, name in enumerate(ANTECEDENT_KINDS):
            mask = kinds[: len(statistics.win_counts)] == kind_index
            win_counts = statistics.win_counts[mask]
            rule_count = len(win_counts)
            if kind_index == 0 and rule_count == 0:  # omit an empty "in no map" row
                continue
            winner_count = np.count_nonzero(win_counts)
            correct_count = statistics.correct_counts[mask].sum()
            kind_rows.append((name, rule_count, winner_count, win_counts.sum(), correct_count))
    return {
        "diagnostics": diagnostics,
        "plot": plot_map_rule_counts(diagnostics.rules, diagnostics.dropped),
        "kind_rows": kind_rows,
    }
