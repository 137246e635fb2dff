"""Prints a comparison as tables or JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
lazy import json

from fuzzyserve.cli.evaluation_output import rename_class_key
from fuzzyserve.cli.output import format_display_name, format_optional_name, print_table
lazy from ruleengine.comparison.result import Comparison, GroupComparison, ModelSummary
lazy from ruleengine.comparison.scores import ScoreComparison
lazy from ruleengine.core.scalars import Scalar, escape_unprintable
lazy from ruleengine.metrics.intervals import Interval

_MAX_LISTED_ITEMS = 10
_MAX_TEXT_LENGTH = 200
_GROUP_METRICS = ("accuracy", "log_loss")


def print_comparison_json(
    comparison: Comparison, group_column: str | None, regressions: list[str]
) -> None:
    report = asdict(comparison, dict_factory=rename_class_key)
    print(json.dumps(report | {"by": group_column, "regressions": regressions}))


def format_regression(comparison: Comparison, metric: str, tolerance: float) -> str:
    is_certain = comparison.find_regressions([metric], tolerance)
    margin = f" by more than {tolerance:g}" if tolerance else ""
    difference = _format_interval(comparison.scores[metric].difference, "+.4g")
    verb = "is" if is_certain else "may be"
    return f"B {verb} worse than A in {_format_metric(metric)}{margin}: B - A is {difference}"


def print_comparison_tables(
    comparison: Comparison, paths: Sequence[Path], group_column: str | None
) -> None:
    for name, path, summary in zip("AB", paths, (comparison.a, comparison.b), strict=True):
        print(f"{name}: {escape_unprintable(str(path))}, {summary.method}")
        _print_model_notes(summary)
    title = f"\n{comparison.rows:,} rows, with {100 * comparison.confidence:g}% intervals"
    if comparison.unlabeled_rows:
        title += f"; {comparison.unlabeled_rows:,} more have no class and were skipped"
    _print_scores(title, comparison)
    _print_disagreement(comparison)
    _print_changes(comparison)
    if comparison.groups is not None:
        _print_groups(format_display_name(group_column or ""), comparison.groups)


def _format_metric(metric: str) -> str:
    return "AUC" if metric == "auc" else metric.replace("_", " ")


def _format_interval(interval: Interval, spec: str = ".4f") -> str:
    return f"{interval.estimate:{spec}} [{interval.low:{spec}}, {interval.high:{spec}}]"


def _format_names(values: Sequence[Scalar]) -> str:
    names = ", ".join(map(format_display_name, values[:_MAX_LISTED_ITEMS]))
    omitted_count = len(values) - _MAX_LISTED_ITEMS
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def _format_long_text(text: str) -> str:
    """Shorten the middle, since a rule ends with its class."""
    half = _MAX_TEXT_LENGTH // 2
    is_short = len(text) <= _MAX_TEXT_LENGTH
    return escape_unprintable(text if is_short else f"{text[:half]} ... {text[-half:]}")


def _print_section(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], left_aligned_count: int = 1
) -> None:
    if row_list := list(rows):
        print(title)
        print_table(headings, row_list, left_aligned_count)


def _print_model_notes(summary: ModelSummary) -> None:
    if summary.extra_inputs:
        print(f"   only it reads {_format_names(summary.extra_inputs)}")
    if summary.extra_classes:
        print(f"   only it has the class {_format_names(summary.extra_classes)}")
    if summary.no_class:
        print(f"   rows that got no class, counted as wrong: {summary.no_class:,}")
    if summary.not_in_model:
        print(f"   rows of a class that it lacks, counted as wrong: {summary.not_in_model:,}")


def _print_scores(title: str, comparison: Comparison) -> None:
    rows = (
        [
            _format_metric(metric),
            _format_interval(score.a),
            _format_interval(score.b),
            _format_interval(score.difference, "+.4f"),
            score.outcome,
        ]
        for metric, score in comparison.scores.items()
    )
    _print_section(title, ["", "A", "B", "B - A", "B is"], rows)


def _print_disagreement(comparison: Comparison) -> None:
    disagreement = comparison.disagreement
    if not disagreement.rows:
        print("\nThey predict the same class for every row.")
    _print_section(
        f"\nThey disagree on {disagreement.rows:,} of the rows, "
        f"{_format_interval(disagreement.fraction, '.1%')}. "
        f"A is right on {disagreement.a_correct:,} of those, and B on {disagreement.b_correct:,}.",
        ["A predicts", "B predicts", "rows", "A right", "B right"],
        (
            [
                *(format_optional_name(value, "(no class)") for value in (item.a, item.b)),
                *map("{:,}".format, (item.rows, item.a_correct, item.b_correct)),
            ]
            for item in disagreement.transitions[:_MAX_LISTED_ITEMS]
        ),
        left_aligned_count=2,
    )
    is_sampled = comparison.sample_rows < comparison.rows
    scope = f", in a sample of {comparison.sample_rows:,} rows" if is_sampled else ""
    _print_section(
        f"\nWhere they disagree unusually often{scope}:",
        ["segment", "rows", "disagree", "A accuracy", "B accuracy"],
        (
            [
                _format_long_text(item.text),
                f"{item.rows:,}",
                f"{item.disagreement:.1%}",
                f"{item.a_accuracy:.4f}",
                f"{item.b_accuracy:.4f}",
            ]
            for item in comparison.segments
        ),
    )


def _print_changes(comparison: Comparison) -> None:
    _print_section(
        "\nThe features whose effect on the probabilities changed most:",
        ["feature", "effect in A", "effect in B", "change"],
        (
            [
                format_display_name(item.name),
                *(
                    "unused" if value is None else f"{value:.4f}"
                    for value in (item.a_effect, item.b_effect, item.change)
                ),
            ]
            for item in comparison.features[:_MAX_LISTED_ITEMS]
        ),
    )
    _print_section(
        "\nThe rules whose rows changed most, with the mean probability of the rule's class:",
        ["of", "rule", "rows", "disagree", "in A", "in B"],
        (
            [
                item.model.upper(),
                _format_long_text(item.text),
                f"{item.rows:,}",
                f"{item.disagreements:,}",
                f"{item.a_probability:.3f}",
                f"{item.b_probability:.3f}",
            ]
            for item in comparison.rules
        ),
        left_aligned_count=2,
    )


def _format_group_score(score: ScoreComparison | None) -> list[str]:
    return [_format_interval(score.difference, "+.4f"), score.outcome] if score else ["-", "-"]


def _print_groups(heading: str, groups: Sequence[GroupComparison]) -> None:
    headings = [heading, "rows", "disagree"]
    for metric in _GROUP_METRICS:
        headings += [f"{_format_metric(metric)}, B - A", "B is"]
    rows = (
        [
            format_optional_name(item.group, "(missing)"),
            f"{item.rows:,}",
            f"{item.disagreement.fraction.estimate:.1%}",
            *(cell for key in _GROUP_METRICS for cell in _format_group_score(item.scores.get(key))),
        ]
        for item in groups
    )
    _print_section("", headings, rows)
