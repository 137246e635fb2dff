"""A kind-independent description of the tables whose contributions sum to a model's scores."""

from collections.abc import Callable
from typing import NamedTuple

from ruleengine.core.model import Model
from ruleengine.utils.typing import Float64Array


class GridAxis(NamedTuple):
    """The terms of one dimension. A continuous axis has its peaks first, and then other terms."""

    name: str
    term_names: list[str]
    peaks: Float64Array  # empty unless the axis is continuous
    format_ticks: Callable[[list[float]], list[str]] | None = None  # unless they are plain numbers


class ScoreGrid(NamedTuple):
    """The selected terms and classes of one table."""

    feature_names: list[str]
    importance: float  # the table's fraction of the sum over all tables
    axes: list[GridAxis]  # a sparse table has one axis, whose terms are combinations
    class_indices: list[int]  # the most affected first; with two classes, only the second
    scores: Float64Array  # (len(class_indices), *term_counts), in log-odds
    supports: Float64Array  # term_counts: the examples of each rule
    is_truncated: bool  # whether terms that have examples were omitted


class ScoreGridSet(NamedTuple):
    grids: list[ScoreGrid]  # in descending order of importance
    table_count: int  # including those that pass the filter and have no grid


type TableFilter = Callable[[tuple[int, ...]], bool]  # takes a table's feature indices
# Takes the maximum grid count, a filter, and a class index instead of the most affected classes.
type ScoreGridBuilder = Callable[[Model, int, TableFilter | None, int | None], ScoreGridSet]
