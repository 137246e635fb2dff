import polars as pl

from ruleengine.core.features import UNSEEN_CATEGORY
from ruleengine.io.parsing import ClassMatcher
from ruleengine.preprocessing.columns import factorize_column, merge_spellings


def test_trailing_period_after_word_is_same_category():
    words = [">50K", ">50K", ">50K.", "Repaid.", "repaid", "repaid"]
    codes = ["250", "250.", "St", "St.", "wait", "wait..."]
    values, indices = merge_spellings(factorize_column(pl.Series(words + codes), ""))
    actual = [values[index] for index in indices]
    assert actual == [">50K"] * 3 + ["repaid"] * 3 + codes


def test_matcher_ignores_trailing_period():
    matcher = ClassMatcher(["repaid", "250", "late", "late."])
    indices = [matcher.find_index(value) for value in ("Repaid.", "250.", "late", "late.")]
    assert indices == [0, UNSEEN_CATEGORY, 2, 3]
