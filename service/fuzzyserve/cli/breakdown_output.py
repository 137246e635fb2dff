"""Prints an evaluation's tables of thresholds, decisions and groups."""

from collections.abc import Mapping, Sequence

from fuzzyserve.cli.output import format_display_name, format_optional_name, print_table
lazy from ruleengine.core.scalars import Scalar
lazy from ruleengine.model_selection.breakdown import DecisionScores, DetailedEvaluation

_MAX_THRESHOLD_CLASSES = 5
_MAX_MIX_CLASSES = 10


def print_breakdown(
    evaluation: DetailedEvaluation, class_names: Sequence[str], group_column: str | None
) -> None:
    _print_thresholds(evaluation)
    if evaluation.decisions is not None:
        _print_decisions(evaluation, class_names, evaluation.decisions)
    if evaluation.groups is not None:
        heading = format_display_name(group_column or "")
        _print_groups(heading, evaluation.groups)
        if evaluation.decisions is not None:
            _print_group_decisions(heading, evaluation, class_names, evaluation.groups)


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.4f}"


def _print_thresholds(evaluation: DetailedEvaluation) -> None:
    if evaluation.positive_class is None and len(evaluation.classes) > _MAX_THRESHOLD_CLASSES:
        print("\nFor a table of thresholds, choose a class with --positive.")
        return
    print("\nFlagging the rows whose probability of a class is at least a threshold:")
    rows = (
        [
            format_display_name(scores.value),
            f"{scores.threshold:.2f}",
            f"{scores.rows:,}",
            f"{scores.fraction:.1%}",
            *map(_format_score, (scores.precision, scores.recall, scores.false_positive_rate)),
        ]
        for scores in evaluation.thresholds
    )
    print_table(
        ["class", "threshold", "rows", "share", "precision", "recall", "false positive rate"], rows
    )


def _select_mix_classes(evaluation: DetailedEvaluation) -> list[int]:
    """Return the indices of the most frequent classes, in their own order."""
    supports = [scores.support for scores in evaluation.classes]
    indices = sorted(range(len(supports)), key=supports.__getitem__, reverse=True)
    return sorted(indices[:_MAX_MIX_CLASSES])


def _format_decision(scores: DecisionScores, class_indices: Sequence[int]) -> list[str]:
    shares = [scores.classes[index] for index in class_indices]
    return [
        format_optional_name(scores.decision, "(no class)"),
        f"{scores.rows:,}",
        f"{scores.fraction:.1%}",
        *(f"{share.rows:,} ({share.fraction:.1%})" for share in shares),
    ]


def _print_decisions(
    evaluation: DetailedEvaluation, class_names: Sequence[str], decisions: Sequence[DecisionScores]
) -> None:
    class_indices = _select_mix_classes(evaluation)
    print("\nThe policy's decisions, with the true classes of their rows:")
    print_table(
        ["decision", "rows", "share", *(class_names[index] for index in class_indices)],
        (_format_decision(scores, class_indices) for scores in decisions),
    )
    print()
    rows = (
        [
            format_display_name(name),
            format_optional_name(scores.decision, "(no class)"),
            f"{count:,}",
        ]
        for scores in decisions
        for name, count in scores.decided_by.items()
    )
    print_table(["decided by", "decision", "rows"], rows, left_aligned_count=2)


def _print_groups(heading: str, groups: Mapping[Scalar | None, DetailedEvaluation]) -> None:
    attributes = {
        "accuracy": "accuracy",
        "balanced accuracy": "balanced_accuracy",
        "AUC": "auc",
        "average precision": "average_precision",
        "log loss": "log_loss",
        "calibration error": "calibration_error",
    }
    rows = (
        [
            format_optional_name(value, "(missing)"),
            f"{group.rows:,}",
            *(_format_score(getattr(group, name)) for name in attributes.values()),
        ]
        for value, group in groups.items()
    )
    print()
    print_table([heading, "rows", *attributes], rows)


def _print_group_decisions(
    heading: str,
    evaluation: DetailedEvaluation,
    class_names: Sequence[str],
    groups: Mapping[Scalar | None, DetailedEvaluation],
) -> None:
    class_indices = _select_mix_classes(evaluation)
    rows = (
        [format_optional_name(value, "(missing)"), *_format_decision(scores, class_indices)]
        for value, group in groups.items()
        for scores in group.decisions or ()
    )
    print()
    print_table(
        [heading, "decision", "rows", "share", *(class_names[index] for index in class_indices)],
        rows,
        left_aligned_count=2,
    )
