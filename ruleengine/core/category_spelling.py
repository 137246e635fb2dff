"""Indexes of categories by how they may be spelled, which are updated without being rebuilt."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, cast

from ruleengine.core.copy_on_write import update_mapping
from ruleengine.core.scalars import Scalar, to_int_if_integral
from ruleengine.core.spelling import make_match_key
from ruleengine.core.units import parse_plain_number

type IndexedCategories = Iterable[tuple[int, Scalar]]


def _compute_bucket_updates[Key: Hashable, Item](
    buckets: Mapping[Key, tuple[Item, ...]],
    removed: Iterable[tuple[Key, Item]],
    added: Iterable[tuple[Key, Item]],
) -> dict[Key, tuple[Item, ...] | None]:
    """Return the argument of `update_mapping` that removes and adds (key, item) pairs."""
    updates: dict[Key, tuple[Item, ...] | None] = {}
    for key, item in removed:
        bucket = updates.get(key) or buckets[key]
        updates[key] = tuple(other for other in bucket if other != item) or None
    for key, item in added:
        other_items = updates[key] if key in updates else buckets.get(key)
        updates[key] = (*other_items, item) if other_items else (item,)
    return updates


class TextSpellings(NamedTuple):
    """The text categories, by `make_match_key`."""

    indices_by_key: Mapping[Hashable, tuple[int, ...]] = {}
    decimal_count: int = 0  # of the categories that consist of digits

    def with_changes(self, removed: IndexedCategories, added: IndexedCategories) -> TextSpellings:
        old_texts, new_texts = (
            {index: category for index, category in pairs if isinstance(category, str)}
            for pairs in (removed, added)
        )
        updates = _compute_bucket_updates(
            self.indices_by_key,
            zip(map(make_match_key, old_texts.values()), old_texts, strict=True),
            zip(map(make_match_key, new_texts.values()), new_texts, strict=True),
        )
        old_count, new_count = (
            sum(map(str.isdecimal, texts.values())) for texts in (old_texts, new_texts)
        )
        return TextSpellings(
            update_mapping(self.indices_by_key, updates), self.decimal_count + new_count - old_count
        )


class NumberSpellings(NamedTuple):
    """The categories that are numbers or spell one."""

    categories_by_number: Mapping[float, tuple[Scalar, ...]] = {}
    ambiguous_numbers: Mapping[float, bool] = {}  # the keys are those with several categories
    width_counts: Counter[int] = Counter()
    usual_width: int | None = None  # `None` unless one width is the most frequent
    plain_count: int = 0  # of the texts that are exactly how Python writes their number

    def with_changes(self, removed: IndexedCategories, added: IndexedCategories) -> NumberSpellings:
        old_pairs, new_pairs = (
            [
                (number, value)
                for _, value in pairs
                if (number := try_read_number(value)) is not None
            ]
            for pairs in (removed, added)
        )
        updates = _compute_bucket_updates(self.categories_by_number, old_pairs, new_pairs)
        ambiguous_updates = {
            number: is_ambiguous or None
            for number, bucket in updates.items()
            if (is_ambiguous := len(bucket or ()) > 1) != (number in self.ambiguous_numbers)
        }
        old_widths, new_widths = (
            Counter(len(str(category)) for _, category in pairs) for pairs in (old_pairs, new_pairs)
        )
        width_counts = self.width_counts + new_widths - old_widths
        max_count = max(width_counts.values(), default=0)
        widths = [width for width, count in width_counts.items() if count == max_count]
        old_count, new_count = (
            sum(category == str(number) for number, category in pairs)
            for pairs in (old_pairs, new_pairs)
        )
        return NumberSpellings(
            update_mapping(self.categories_by_number, updates),
            update_mapping(self.ambiguous_numbers, ambiguous_updates),
            width_counts,
            widths[0] if len(widths) == 1 else None,
            self.plain_count + new_count - old_count,
        )

    def find_category(self, number: float) -> Scalar | None:
        """Return the only category that spells `number`, or the only one of the usual width."""
        categories = self.categories_by_number.get(number, ())
        if len(categories) > 1:
            categories = tuple(item for item in categories if len(str(item)) == self.usual_width)
        return categories[0] if len(categories) == 1 else None

    def has_categories(self) -> bool:
        """Return whether `find_category` finds one for any number."""
        return len(self.categories_by_number) > len(self.ambiguous_numbers) or any(
            self.find_category(number) is not None for number in self.ambiguous_numbers
        )


def try_read_number(value: Scalar) -> int | float | None:
    if not isinstance(value, str):
        return None if isinstance(value, bool) else cast(float, to_int_if_integral(value))
    text = value.strip()
    if text[:1].isalpha():  # much faster than the exception
        return None
    with suppress(ValueError):
        return int(text) if text.isdecimal() else try_read_number(parse_plain_number(text))
    return None
