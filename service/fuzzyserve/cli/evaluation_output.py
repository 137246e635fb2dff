"""Prints an evaluation as tables or JSON."""

from dataclasses import asdict, replace
from typing import Any
lazy import heapq
lazy import json

from fuzzyserve.cli.breakdown_output import print_breakdown
from fuzzyserve.cli.output import format_display_name, print_table
lazy from ruleengine.model_selection.breakdown import DetailedEvaluation
lazy from ruleengine.model_selection.evaluation import Evaluation

_MAX_MATRIX_CLASSES = 30
_MAX_LISTED_CONFUSIONS = 20


def print_evaluation_json(
    evaluation: Evaluation, fold_count: int | None, group_column: str | None
) -> None:
    report = {"folds": fold_count} | _build_report(evaluation)
    if isinstance(evaluation, DetailedEvaluation) and evaluation.groups is not None:
        report["by"] = group_column
        report["groups"] = [
            {"group": value} | _build_report(group) for value, group in evaluation.groups.items()
        ]
    print(json.dumps(report))


def _build_report(evaluation: Evaluation) -> dict[str, Any]:
    if isinstance(evaluation, DetailedEvaluation):
        evaluation = replace(evaluation, groups=None)
    report = asdict(evaluation, dict_factory=rename_class_key)
    for key in ("decisions", "groups"):
        if report.get(key) is None:
            report.pop(key, None)
    fuzziness = report.pop("fuzziness") or {}
    return report | fuzziness


def rename_class_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {"class" if key == "value" else key: value for key, value in pairs}


def print_evaluation_tables(
    evaluation: Evaluation, fold_count: int | None, group_column: str | None
) -> None:
    title = f"{evaluation.rows:,} rows"
    if fold_count:
        title += f", held out in {fold_count} folds"
    elif evaluation.last_class_accuracy is not None:
        title += ", each tested and then learned"
    if evaluation.unlabeled_rows:
        title += f"; {evaluation.unlabeled_rows:,} more have no class and were skipped"
    print(f"{title}\n")
    _print_overall_scores(evaluation)
    print()
    class_names = _format_class_names(evaluation)
    _print_class_scores(evaluation, class_names)
    print()
    if len(class_names) <= _MAX_MATRIX_CLASSES:
        _print_confusion_matrix(evaluation, class_names)
    else:
        _print_top_confusions(evaluation, class_names)
    unclassified_count = sum(scores.no_class for scores in evaluation.classes)
    if unclassified_count:
        print(f"\nRows that got no class, counted as wrong: {unclassified_count:,}")
    unknown_classes = ", ".join(
        f"{name} ({scores.not_in_model:,})"
        for name, scores in zip(class_names, evaluation.classes, strict=True)
        if scores.not_in_model
    )
    if unknown_classes:
        print(f"\nRows of a class that the model lacks, counted as wrong: {unknown_classes}")
    if isinstance(evaluation, DetailedEvaluation):
        print_breakdown(evaluation, class_names, group_column)


def _format_class_names(evaluation: Evaluation) -> list[str]:
    """Return the display names of the classes, as JSON if two would collide, like 1 and "1"."""
    values = [scores.value for scores in evaluation.classes]
    class_names = [format_display_name(value) for value in values]
    if len(set(class_names)) == len(class_names):
        return class_names
    return [format_display_name(json.dumps(value, ensure_ascii=False)) for value in values]


def _print_overall_scores(evaluation: Evaluation) -> None:
    scores = {
        "accuracy": evaluation.accuracy,
        "repeating the last class": evaluation.last_class_accuracy,
        "balanced accuracy": evaluation.balanced_accuracy,
        "geometric mean": evaluation.geometric_mean,
        "coverage": evaluation.coverage,
        "calibration error": evaluation.calibration_error,
        "relative cost": evaluation.relative_cost,
    }
    if isinstance(evaluation, DetailedEvaluation):
        scores["AUC"] = evaluation.auc
        scores["average precision"] = evaluation.average_precision
        scores["log loss"] = evaluation.log_loss
    if evaluation.fuzziness:
        for name, score in asdict(evaluation.fuzziness).items():
            scores[name.replace("_", " ")] = score
    rows = [[name, f"{score:.4f}"] for name, score in scores.items() if score is not None]
    print_table(["", ""], [*rows, ["cost", f"{evaluation.cost:,.8g}"]])


def _print_class_scores(evaluation: Evaluation, class_names: list[str]) -> None:
    rows = []
    for name, scores in zip(class_names, evaluation.classes, strict=True):
        score_cells = [f"{score:.4f}" for score in (scores.precision, scores.recall, scores.f1)]
        rows.append([name, *score_cells, f"{scores.support:,}"])
    print_table(["class", "precision", "recall", "F1", "support"], rows)


def _print_confusion_matrix(evaluation: Evaluation, class_names: list[str]) -> None:
    headings = class_names
    matrix = evaluation.confusion
    if any(scores.no_class for scores in evaluation.classes):
        headings = [*class_names, "(no class)"]
        matrix = [
            [*row, scores.no_class] for row, scores in zip(matrix, evaluation.classes, strict=True)
        ]
    rows = ([name, *map("{:,}".format, row)] for name, row in zip(class_names, matrix, strict=True))
    print_table(["true \\ predicted", *headings], rows)


def _print_top_confusions(evaluation: Evaluation, class_names: list[str]) -> None:
    confusions = (
        (count, class_names[true_index], class_names[predicted_index])
        for true_index, row in enumerate(evaluation.confusion)
        for predicted_index, count in enumerate(row)
        if count and true_index != predicted_index
    )
    print("The commonest mistakes; --json has the whole confusion matrix.")
    top_confusions = heapq.nlargest(_MAX_LISTED_CONFUSIONS, confusions)
    rows = (
        [true_name, predicted_name, f"{count:,}"]
        for count, true_name, predicted_name in top_confusions
    )
    print_table(["true", "predicted", "rows"], rows, left_aligned_count=2)
