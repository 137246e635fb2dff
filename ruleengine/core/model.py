"""The protocols through which storage, serving and the estimators use a model of any kind.

Each protocol extends the previous one: `Model` predicts and explains, `OnlineModel` also learns
and applies changes, `ListableRuleModel` also lists rules, and `EditableRuleModel` also edits them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

type Explanation = dict[str, Any]
type ExplanationEncoder = Callable[[bool, int], bytes]  # takes `redact` and `reason_count`
type LearningState = dict[str, Any]  # of built-in and NumPy types


class LabeledBatch(NamedTuple):
    """Encoded training examples, as `preprocessing.schema_extension.encode_examples` returns them.

    `manifest` is the model's own, or an extension of it if the examples introduce classes,
    categories or missing values.
    """

    manifest: Manifest
    rows: Float64Array  # (row_count, feature_count)
    class_indices: Int64Array  # (row_count,)
    weights: Float64Array  # (row_count,)

    def select_rows(self, selection: slice | Int64Array) -> LabeledBatch:
        return LabeledBatch(
            self.manifest,
            self.rows[selection],
            self.class_indices[selection],
            self.weights[selection],
        )


class UpdateResult(NamedTuple):
    change: Change
    is_correct: BoolArray  # (row_count,): the model predicted the example's class before the update


class RuleFilter(NamedTuple):
    """The criteria of `ListableRuleModel.list_rules`. `None` matches every rule."""

    consequent: str | None = None  # a class, formatted as text
    text: str | None = None  # a case-insensitive substring of the rule's text
    pinned: bool | None = None


class RulePage(NamedTuple):
    rules: list[dict[str, Any]]  # `id`, `text`, `if`, `then`, `weight`, `support`, `pinned`, ...
    cursor: str | None  # the start of the next page; `None` on the last page


class Model(Protocol):
    """A manifest and a table of entries, indexed for prediction. Thread-safe.

    `rows` is always (row_count, feature_count), in the order of `manifest.features`. A missing
    value is NaN, and a category is encoded by `CategoricalFeature.encoded_values`.
    """

    # Whether learning gives the same results after the model is rebuilt from `iter_changes`.
    has_canonical_index: ClassVar[bool]

    @property
    def manifest(self) -> Manifest: ...

    def set_training_info(self, training_info: TrainingInfo) -> None:
        """Replace `settings["learning"]` of a model that has just been trained. Not thread-safe.

        Only keys that affect neither predictions nor learning may differ.
        """

    def get_size_stats(self) -> dict[str, int]:
        """Return the counts that describe the model's size, such as the number of rules."""

    def iter_changes(self) -> Iterator[Change]:
        """Yield the whole model as changes of bounded size.

        The first change has the manifest, and each code occurs once.
        """

    def classify_rows(
        self,
        rows: Float64Array,
        *,
        probabilities: bool = False,
        novel: bool = False,
        use_threads: bool = True,
    ) -> PredictionBatch:
        """Classify `rows`, in parallel if `use_threads` is set and there are enough of them.

        `probabilities` and `novel` request the optional arrays of `PredictionBatch`. An invalid row
        does not raise: its class index is a key of `ROW_ERROR_MESSAGES`.
        """

    def bind_buffers(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        """Return a function that classifies the current contents of `rows` into `batch`.

        It has the lowest overhead per call, for a caller that reuses both buffers.
        """

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        """Return, for each row that was classified into `batch`, the keys that explain the result.

        `redact` omits the categories and numbers that derive from too few examples. Unless
        `reason_count` is 0, `reasons` lists up to that many `Reason`s: those that favor the
        predicted class first, by size. A model whose contributions add up to its log-odds also
        returns `baseline` and `remainder`.
        """

    def encode_explanations(
        self, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        """Return the result of `explain_rows` as JSON, with a line feed after each row."""

    def bind_explanation(self, row: Float64Array, batch: PredictionBatch) -> ExplanationEncoder:
        """Return `encode_explanations` for one-row buffers, with the lowest overhead per call."""

    def compute_class_totals(self) -> Float64Array:
        """Return values proportional to the weighted class prior, or all 0 if there is none."""

    def compute_feature_importances(self) -> Float64Array:
        """Return a nonnegative value for each feature. They sum to 1, or are all 0."""

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        """Return a curve for each label of the continuous features among `feature_indices`.

        With `rule_id`, return a curve for each condition of that rule instead. Only the conditions
        on those features have points.
        """

    def to_online_model(self) -> OnlineModel:
        """Return this model as an `OnlineModel`.

        The result may take ownership of this model's arrays, so do not use this model afterwards.
        """


class OnlineModel(Model, Protocol):
    """A model that applies changes in place, at a cost that depends only on the change.

    Concurrency:

    - Only `learn_in_place`, `set_learning_state` and the function that `prepare_change` returns
      mutate the model. They need exclusive access, and invalidate earlier prediction batches and
      the results of `bind_buffers` and `bind_explanation`.
    - `compute_update` and `prepare_change` may run concurrently with readers, but one at a time.
    - `iter_changes` takes a snapshot when it is called, so its result can be consumed later.
    """

    def compute_update(self, examples: LabeledBatch) -> UpdateResult:
        """Return the change that learning `examples` would make, without applying it.

        `examples` must be encoded for the current manifest.
        """

    def learn_in_place(self, examples: LabeledBatch, *, return_predictions: bool) -> AnyArray:
        """Learn `examples` sequentially, without producing a `Change`.

        With `return_predictions`, return the class index that was predicted for each example before
        it was learned. Otherwise the result may be empty.
        """

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        """Return a new mask of the categories of a large feature that no entry or setting names.

        It has the same concurrency requirements as `compute_update`.
        """

    def get_learning_state(self) -> LearningState:
        """Return what later results depend on besides the entries. Arrays are not copied."""

    def set_learning_state(self, state: LearningState) -> None:
        """Adopt a copy of `get_learning_state`, of a model with the same manifest and entries."""

    def get_entries(self, codes: PackedCodes) -> Change:
        """Return the current entries of `codes`, omitting the codes that have none."""

    def prepare_change(self, change: Change) -> Callable[[], None]:
        """Do the expensive part of applying `change`, and return a fast function to commit it."""


@runtime_checkable
class ListableRuleModel(OnlineModel, Protocol):
    def list_rules(self, rule_filter: RuleFilter, cursor: str | None, limit: int) -> RulePage:
        """Return up to `limit` rules that match `rule_filter`, starting at `cursor`.

        Each call scans a bounded number of rules, so any page may be short or empty.
        """


@runtime_checkable
class EditableRuleModel(ListableRuleModel, Protocol):
    """A `ListableRuleModel` whose rules can be edited.

    `compute_edit` has the same concurrency requirements as `compute_update`.
    """

    def compute_edit(self, edits: Sequence[object]) -> Change:
        """Return the change for manual `edits` of rules. An invalid edit raises `RowError`."""

    def count_pinned_rules(self) -> int:
        """Return the number of rules that an edit has set and no edit has released."""

    def migrate_pinned_rules(self, successor: OnlineModel) -> Change:
        """Return the change that adds the pinned rules to `successor`.

        Raise `InputError` with the reason if a rule is incompatible with `successor`.
        """


def require_editable(model: OnlineModel) -> EditableRuleModel:
    """Return `model`, or raise `InputError` if it is not an `EditableRuleModel`."""
    if not isinstance(model, EditableRuleModel):
        kind = model.manifest.kind.capitalize()
        if isinstance(model, ListableRuleModel):
            raise InputError(
                f"the rules of {kind.lower()} models cannot be edited; to pin rules, train with "
                "the method chi"
            )
        raise InputError(f"a {kind} model has no rules to edit; it learns from examples")
    return model


def count_pinned_rules(model: OnlineModel) -> int:
    """Return the number of pinned rules, which is 0 for a model that is not editable."""
    return model.count_pinned_rules() if isinstance(model, EditableRuleModel) else 0
