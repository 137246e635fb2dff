"""`fuzzyserve evaluate`: scores a saved model, a stream or cross-validation."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from fuzzyserve.cli.evaluation_output import print_evaluation_json, print_evaluation_tables
from fuzzyserve.cli.learner_options import LearnerOptions, add_learner_options, parse_class_weight
from fuzzyserve.cli.options import (
    DEFAULT_ENCODING,
    EncodingOption,
    NoHeaderOption,
    PolicyOption,
    SchedulerOption,
    TargetOption,
    WeightColumnOption,
    WorksheetOption,
    load_policy,
    make_whole_file_sources,
    should_use_mapreduce,
)
lazy from ruleengine import load
lazy from ruleengine.estimators.online import OnlineClassifier
lazy from ruleengine.estimators.validation import cross_validate, evaluate_stream
lazy from ruleengine.io.formats import is_model_file
lazy from ruleengine.io.paths import resolve_locations
lazy from ruleengine.io.prediction_data import read_update_data
lazy from ruleengine.mapreduce.partitioning import LabeledReadOptions
lazy from ruleengine.mapreduce.prediction import evaluate_files, evaluate_in_chunks
lazy from ruleengine.model_selection.summaries import NO_BREAKDOWN, Breakdown
lazy from ruleengine.policy.spec import check_policy
lazy from ruleengine.preprocessing.columns import factorize_column

_DEFAULT_FOLD_COUNT = 5


@add_learner_options
def evaluate(
    names: Annotated[
        list[str],
        Argument(metavar="[MODEL] DATA...", help="A model to score, if any, and data files."),
    ],
    target: TargetOption,
    learner_options: LearnerOptions,
    folds: Annotated[
        int | None, Option(min=2, metavar="K", help=f"Default: {_DEFAULT_FOLD_COUNT}.")
    ] = None,
    stream: Annotated[
        bool, Option("--stream", help="Test on each row in order, and then learn from it.")
    ] = False,
    policy_path: PolicyOption = None,
    group_column: Annotated[
        str | None, Option("--by", metavar="COLUMN", help="Also score each value of this column.")
    ] = None,
    positive: Annotated[
        str | None,
        Option(
            metavar="CLASS", help="The class for AUC and thresholds. Default: the rarer of two."
        ),
    ] = None,
    output_format: Annotated[Literal["text", "json"], Option("--format")] = "text",
    as_json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    weight_column: WeightColumnOption = None,
    no_header: NoHeaderOption = False,
    sheet: WorksheetOption = None,
    encoding: EncodingOption = DEFAULT_ENCODING,
    scheduler: SchedulerOption = None,
) -> None:
    """Score a model on data files or, without a model, cross-validate."""
    paths = [Path(name) for name in names]
    has_model = is_model_file(paths[0])
    if any(map(is_model_file, paths[1:])) or (has_model and len(paths) == 1):
        raise BadParameter("give the model first, and then at least one data file")
    if stream and folds is not None:
        raise BadParameter("a stream has no folds", param_hint="--folds")
    if scheduler and (stream or not has_model):
        raise BadParameter("a cluster only scores a saved model", param_hint="--scheduler")
    breakdown = Breakdown(load_policy(policy_path), group_column, positive)
    if stream and breakdown != NO_BREAKDOWN:
        raise BadParameter("--policy, --by and --positive do not apply", param_hint="--stream")
    if has_model:
        allowed_options = LearnerOptions(class_weight=learner_options.class_weight)
        if folds is not None or learner_options != allowed_options:
            raise BadParameter("--folds and the options of train do not apply to a saved model")
        estimator = load(paths[0])
        model = estimator.model_
        if breakdown.policy:
            check_policy(breakdown.policy, model.manifest)
        class_weight = parse_class_weight(learner_options.class_weight or [])
        read_arguments = (target, not no_header, sheet, weight_column)
        read_options = LabeledReadOptions(*read_arguments)
        files = resolve_locations(names[1:], encoding)
        if stream:
            updates = [
                read_update_data(source, model.manifest, *read_arguments)
                for source in make_whole_file_sources(files)
            ]
            classifier = _require_online_classifier(estimator)
            evaluation = evaluate_stream(classifier, updates, class_weight)
        elif should_use_mapreduce(files, bool(scheduler)):
            evaluation = evaluate_in_chunks(
                model, files, read_options, scheduler, class_weight, breakdown
            )
        else:
            sources = make_whole_file_sources(files)
            evaluation = evaluate_files(model, sources, read_options, class_weight, breakdown)
    else:
        files = resolve_locations(names, encoding)
        table = learner_options.read_training_data(
            files, target, not no_header, sheet, weight_column, breakdown.list_columns()
        )
        estimator = table.configure_learner(learner_options.build_estimator())
        X, y = table.features, table.classes
        learner_options.check_class_weight(factorize_column(y, target).values)
        with table.locate_errors():
            if stream:
                evaluation = evaluate_stream(
                    _require_online_classifier(estimator),
                    [(X, y, table.weights)],
                    estimator.get_params().get("class_weight"),
                )
            else:
                folds = folds or _DEFAULT_FOLD_COUNT
                evaluation = cross_validate(
                    estimator,
                    X,
                    y,
                    folds,
                    learner_options.validation,
                    table.weights,
                    breakdown,
                    {
                        name: column.gather(table.row_indices)
                        for name, column in table.raw_columns.items()
                    },
                    table.decimal_separator,
                )
        evaluation = replace(evaluation, unlabeled_rows=table.unlabeled_count)
    if as_json or output_format == "json":
        print_evaluation_json(evaluation, folds, group_column)
    else:
        print_evaluation_tables(evaluation, folds, group_column)


def _require_online_classifier(estimator: object) -> OnlineClassifier:
    if not isinstance(estimator, OnlineClassifier):
        raise BadParameter("this kind of model cannot learn from a stream", param_hint="--stream")
    return estimator
