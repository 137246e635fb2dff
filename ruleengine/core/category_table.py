"""The lookup tables of a list of categories, cached across manifests."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from ruleengine.core.category_spelling import NumberSpellings, TextSpellings, try_read_number
from ruleengine.core.copy_on_write import find_changed_indices, update_mapping, update_sequence
from ruleengine.core.scalars import Scalar, format_scalar, make_scalar_key, require_distinct
from ruleengine.core.sorted_categories import NO_CATEGORY, SortedCategories
from ruleengine.core.spelling import MISSING_INDEX, MISSING_TEXTS, UNKNOWN_INDEX, make_match_key
from ruleengine.utils.typing import Float64Array


class CategoryTable:
    """Immutable lookup tables derived from `categories`.

    Online learning replaces the manifest often, so `with_changes` costs only what it changes.
    """

    def __init__(self, categories: Sequence[Scalar]) -> None:
        self.categories = categories
        self.is_numeric = bool(categories) and all(map(_is_exact_number, categories))
        self.type_counts = Counter(map(type, categories))
        self.fraction_count = self._count_fractions(categories)
        # Not in the order of `categories`; `encode_categories` is.
        self.encoded_values: Mapping[Hashable, float] = self._encode_pairs(enumerate(categories))
        self._cache: dict[Callable[..., Any], Any] = {}

    def _count_fractions(self, categories: Iterable[Any]) -> int:
        return sum(not value.is_integer() for value in categories) if self.is_numeric else 0

    def _encode_pairs(self, pairs: Iterable[tuple[int, Scalar]]) -> dict[Hashable, float]:
        return {
            make_scalar_key(category): float(category if self.is_numeric else index)
            for index, category in pairs
        }

    def with_changes(self, updates: Mapping[int, Scalar]) -> CategoryTable:
        """Return a table with the categories `updates`, by index, which replace or append."""
        if not updates:
            return self
        removed = {index: self.categories[index] for index in updates if index in self._indices}
        table = CategoryTable(())
        table.categories = update_sequence(self.categories, updates)
        table.type_counts = self.type_counts + Counter(map(type, updates.values()))
        table.type_counts -= Counter(map(type, removed.values()))
        if self._may_change_encoding(removed.values(), updates.values(), table.type_counts):
            table = CategoryTable(table.categories)
        else:
            self._derive_tables(table, removed, updates)
        if len(table.encoded_values) < len(table.categories):
            require_distinct(table.categories, "category")
        return table

    @property
    def _indices(self) -> range:
        return range(len(self.categories))

    def _may_change_encoding(
        self, removed: Iterable[Scalar], added: Iterable[Scalar], type_counts: Counter[Any]
    ) -> bool:
        if self.is_numeric:
            return not all(map(_is_exact_number, added))
        has_only_numbers = not any(issubclass(item, str | bool) for item in type_counts)
        return has_only_numbers and not (self.categories and all(map(_is_exact_number, removed)))

    def _derive_tables(
        self, table: CategoryTable, removed: Mapping[int, Scalar], added: Mapping[int, Scalar]
    ) -> None:
        """Give `table` an updated copy of each lookup table that this one has built."""
        table.is_numeric = self.is_numeric
        table.fraction_count = self.fraction_count + self._count_fractions(added.values())
        table.fraction_count -= self._count_fractions(removed.values())
        deletions = dict.fromkeys(map(make_scalar_key, removed.values()))
        encoded_values = self._encode_pairs(sorted(added.items()))
        table.encoded_values = update_mapping(self.encoded_values, deletions | encoded_values)
        indices: dict[Any, int] = {category: index for index, category in added.items()}
        if "_index_by_number" in vars(self):
            table._index_by_number = update_mapping(self._index_by_number, deletions | indices)
        if "sorted_categories" in vars(self):
            evictions: dict[Any, int] = dict.fromkeys(removed.values(), NO_CATEGORY)
            table.sorted_categories = self.sorted_categories.with_changes(evictions | indices)
        if "_texts" in vars(self):
            table._texts = self._texts.with_changes(removed.items(), added.items())
        if "_numbers" in vars(self):
            table._numbers = self._numbers.with_changes(removed.items(), added.items())

    @cached_property
    def _index_by_number(self) -> Mapping[Hashable, int]:
        return dict(zip(self.categories, self._indices, strict=True))

    @cached_property
    def sorted_categories(self) -> SortedCategories:
        """Requires `is_numeric`."""
        return SortedCategories.from_values(self.encode_categories())

    @cached_property
    def _texts(self) -> TextSpellings:
        return TextSpellings().with_changes((), enumerate(self.categories))

    @cached_property
    def _numbers(self) -> NumberSpellings:
        return NumberSpellings().with_changes((), enumerate(self.categories))

    def encode_categories(self) -> Float64Array:
        """Return the encoded value of each category."""
        if self.is_numeric:
            return np.fromiter(self.categories, np.float64, len(self.categories))
        return np.arange(len(self.categories), dtype=np.float64)

    def find_encoded_index(self, encoded_value: float) -> int:
        """Return the index of the category that a row's value stands for, or `UNKNOWN_INDEX`."""
        if self.is_numeric:
            return self._index_by_number.get(encoded_value, UNKNOWN_INDEX)
        return int(encoded_value) if 0 <= encoded_value < len(self.categories) else UNKNOWN_INDEX

    def find_exact_index(self, value: Scalar) -> int:
        """Return the index of the category `value`, or `UNKNOWN_INDEX`."""
        return self.find_encoded_index(self.encoded_values.get(make_scalar_key(value), np.nan))

    def find_spelling_index(self, text: str) -> int:
        """Return an index, `MISSING_INDEX`, or `UNKNOWN_INDEX` if no category or several match."""
        return self.resolve_match_key(make_match_key(text))

    def resolve_match_key(self, key: Hashable) -> int:
        """Also match "2208" to "02208", since spreadsheets and pandas drop leading zeros."""
        if indices := self._texts.indices_by_key.get(key):
            return indices[0] if len(indices) == 1 else UNKNOWN_INDEX
        if key in MISSING_TEXTS:
            return MISSING_INDEX
        if self._texts.decimal_count and isinstance(key, str) and key.isdecimal():
            number = try_read_number(key)
            if number is not None and str(number) == key:
                category = self._numbers.find_category(number)
                if isinstance(category, str) and category.isdecimal():
                    return self.find_exact_index(category)
        return UNKNOWN_INDEX

    def iter_match_keys(self) -> Iterator[Hashable]:
        """Yield every key that `resolve_match_key` may know. Keys may repeat."""
        numbers = self._numbers.categories_by_number if self._texts.decimal_count else ()
        return chain(self._texts.indices_by_key, MISSING_TEXTS, map(str, numbers))

    def list_changed_categories(self, previous: CategoryTable) -> list[Scalar]:
        """Return the categories of both tables at the indices where they differ."""
        indices = find_changed_indices(previous.categories, self.categories)
        shared_count = min(len(previous.categories), len(self.categories))
        return [
            table.categories[index]
            for table in (previous, self)
            for index in chain(indices, table._indices[shared_count:])
        ]

    def list_changed_match_keys(
        self, previous: CategoryTable, changed_categories: Sequence[Scalar]
    ) -> list[Hashable]:
        """Return the keys that may resolve differently, given `list_changed_categories`."""
        keys = [make_match_key(value) for value in changed_categories if isinstance(value, str)]
        if self._texts.decimal_count or previous._texts.decimal_count:
            numbers = list(map(try_read_number, changed_categories))
            if self._numbers.usual_width != previous._numbers.usual_width:
                numbers += self._numbers.ambiguous_numbers
            keys += [str(number) for number in numbers if number is not None]
        return keys

    @cached_property
    def has_uncertain_type(self) -> bool:
        """Whether readers of a file would disagree on which of the categories are numbers."""
        return self._numbers.has_categories() and self._numbers.plain_count < len(self.categories)

    @cached_property
    def _spells_numbers_as_text(self) -> bool:
        """Whether the first category that a number can match is text."""
        if self.type_counts.keys() <= {str, bool}:
            return True
        return next(
            isinstance(category, str)
            for category in self.categories
            if (number := try_read_number(category)) is not None
            and self._numbers.find_category(number) == category
        )

    def find_equivalent(self, value: Scalar) -> Scalar | None:
        """Return the category that `value` stands for, `None` if it is missing, or else `value`.

        So 2208 is the category "02208", and "TRUE" is `True`. An unseen number becomes text if only
        text categories spell numbers, and the reverse.
        """
        if make_scalar_key(value) in self.encoded_values:
            return value
        index = self.find_spelling_index(format_scalar(value))
        if index != UNKNOWN_INDEX:
            return None if index == MISSING_INDEX else self.categories[index]
        if isinstance(value, str) and (text := value.strip().lower()) in ("true", "false"):
            return text == "true" if bool in self.type_counts else value
        number = try_read_number(value)
        if number is None or not self._numbers.has_categories():
            return value
        if (category := self._numbers.find_category(number)) is not None:
            return category
        if self._spells_numbers_as_text:
            return value if isinstance(value, str) else str(number)
        return number

    def memoize[Result](self, function: Callable[[CategoryTable], Result]) -> Result:
        """Return `function(self)`, which is computed once for each table."""
        if function not in self._cache:
            self._cache[function] = function(self)
        return cast(Result, self._cache[function])

    def __reduce__(self) -> tuple[Any, ...]:
        return get_category_table, (tuple(self.categories),)


def _is_exact_number(category: Scalar) -> bool:
    return not isinstance(category, str | bool) and float(category) == category


_category_tables = WeakValueDictionary[Hashable, CategoryTable]()


def get_category_table(categories: tuple[Scalar, ...]) -> CategoryTable:
    """Return the shared table of `categories`, and create it if there is none."""
    key = categories, tuple(map(type, categories))  # with the types, because True == 1 == 1.0
    table = _category_tables.get(key)
    if table is None:
        table = _category_tables[key] = CategoryTable(categories)
    return table
