"""Random policies and examples, and the plain reference for their decisions."""

import operator
from datetime import date, timedelta

import numpy as np
import polars as pl

COMPARISONS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
DATES = [str(date(2024, 1, 1) + timedelta(days)) for days in range(0, 300, 50)]
# The model reads the first five and excludes `country`. Training lacks the rest, and two jobs.
VALUES_BY_FIELD = {
    "age": [17, 18, 18.5, 40, 65, 70],
    "amount": [-5, 0, 999.5, 1000, 25_000],
    "job": ["clerk", "self-employed", "café owner", "none", "pilot", "spy"],
    "member": [True, False],
    "created": DATES,
    "country": ["XA", "XB", "DE", "New Zealand", "Türkiye"],
    "score": [-1.5, 0, 0.1, 300, 1e20],
    "branch": [0, 7, 12, 2.5, 2**53 + 1, 2**53, "7b"],
    "flagged": [True, False],
    "expires": DATES,
}
ORDERED_FIELDS = ("age", "amount", "created", "score", "expires")


def decide_reference(policy, values, prediction):
    """Return (decision, decided_by) for canonical `values`, in which dates are ISO text."""

    def satisfies(value, condition):
        if value is None:
            return condition == {"missing": True}
        tests = COMPARISONS | {
            "in": lambda value, operand: value in operand,
            "not_in": lambda value, operand: value not in operand,
            "missing": lambda _, operand: not operand,
        }
        return all(tests[name](value, operand) for name, operand in condition.items())

    for rule in policy["rules"]:
        pairs = [(values[name], item) for name, item in rule.get("if", {}).items()]
        for name, item in rule.get("probability", {}).items():
            pairs.append((prediction["probabilities"].get(name, 0), item))
        if all(satisfies(*pair) for pair in pairs):
            return rule["then"], rule["name"]
    return policy.get("default", prediction["class"]), "default"


def generate_training_data(row_count=600):
    rng = np.random.default_rng(0)
    age, amount = rng.uniform(16, 80, row_count).round(1), rng.uniform(0, 30_000, row_count)
    job = rng.choice(VALUES_BY_FIELD["job"][:4], row_count)
    member, days = rng.random(row_count) < 0.5, rng.integers(0, 300, row_count)
    risk = amount / 10_000 - age / 20 + 2 * (job == "none") - 2 * member + days / 80
    X = pl.DataFrame(
        {
            "age": pl.Series(age).scatter(0, None),
            "amount": [f"${value:,.2f}" for value in amount],
            "job": job,
            "member": member,
            "created": [str(date(2024, 1, 1) + timedelta(int(day))) for day in days],
            "country": rng.choice(VALUES_BY_FIELD["country"], row_count),
        }
    )
    return X, np.where(risk + rng.normal(0, 0.5, row_count) > 0, "bad", "good")


def _generate_condition(rng, name):
    values = VALUES_BY_FIELD[name]
    kind = rng.choice(["in", "not_in", "missing", *["compare"] * 4 * (name in ORDERED_FIELDS)])
    if kind == "missing":
        return {"missing": rng.random() < 0.7}
    if kind != "compare":
        return {kind: rng.sample(values, rng.randint(1, len(values) - 1))}
    low, high = sorted(rng.sample(values, 2))
    bounds = [(rng.choice(["gt", "gte"]), low), (rng.choice(["lt", "lte"]), high)]
    return dict(rng.sample(bounds, rng.randint(1, 2)))


def generate_policy(rng, rule_count):
    """`rng` is a `random.Random`. Longer policies have stricter rules, so that late ones match."""
    rules = []
    for index in range(rule_count):
        names = rng.sample(list(VALUES_BY_FIELD), rng.randint(1, 2) + rule_count // 30)
        rule = {"name": f"rule {index}", "then": rng.choice(["decline", "review", 'a "b"'])}
        rule["if"] = {name: _generate_condition(rng, name) for name in names}
        if rng.random() < 0.4:
            threshold = {rng.choice(list(COMPARISONS)): rng.choice([0.1, 0.5, 0.9])}
            rule["probability"] = {rng.choice(["bad", "good", "unknown"]): threshold}
        rules.append(rule)
    # A field that only has lists is a category, so one comparison fixes each type.
    anchors = {"score": {"lt": -100}, "expires": {"lt": "2000-01-01"}}
    rules.append({"name": "never", "if": anchors, "then": "decline"})
    return {"rules": rules} | rng.choice([{}, {"default": "approve"}])


def _list_spellings(name, value):
    if value is None:
        return [None] if name in ("job", "member") else [None, "", "N/A", " ? "]
    if name in ("created", "expires"):
        return [value, f"{value}T00:00:00", f"{date.fromisoformat(value):%d %b %Y}"]
    if name == "amount":
        return [value, f"{'-' * (value < 0)}${abs(value):,.2f}"]
    if name == "flagged":
        return [value, str(value), f" {value}".upper()]
    if isinstance(value, str):
        return [value, value.lower(), f" {value.upper()} ", value.replace(" ", "  ")]
    if name == "branch":
        return [
            value,
            str(value),
            f"00{value}",
            f" {value} ",
            float(value) if value < 99 else value,
        ]
    return [value]


def generate_example(rng):
    """Return the canonical values, and a JSON `features` object that spells them at random."""
    values = {name: rng.choice([*items, None]) for name, items in VALUES_BY_FIELD.items()}
    values["amount"] = values["amount"] or 0  # a row of only missing values is an error
    features = {name: rng.choice(_list_spellings(name, value)) for name, value in values.items()}
    return values, dict(rng.sample(list(features.items()), len(features)))
