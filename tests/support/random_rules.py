"""Seeded random JSON rule bases, with examples near their rules."""

import random


def generate_random_case(seed):
    """Return a rule base and examples. Odd seeds use quarters, so that exact ties are common."""
    rng = random.Random(seed)
    is_grid = seed % 4 < 2  # strong partitions and complete antecedents: the grid index
    draw_number = (
        (lambda low, high: rng.randint(4 * low, 4 * high) / 4) if seed % 2 else rng.uniform
    )
    features, terms = [], []
    for index in range(rng.choice([1, 2, 3, 5, 8, 30])):
        feature = {"name": f"f{index}", "missing": rng.random() < 0.2}
        if rng.random() < 0.35:
            count = rng.choice([1, 2, 3, 12, 300])
            names = (
                [f"c{category}" for category in range(count)]
                if index % 2
                else rng.sample(range(-9, 400), count)
            )
            feature["categories"] = names
        else:
            labels = {f"l{peak}": 2 * peak for peak in range(rng.randint(1, 5))}
            if not is_grid and rng.random() < 0.5:
                labels |= {"wide": [-4, 4, 12], "steep": [1, 1, 2]}
            feature["labels"] = labels
            names = list(labels)
        features.append(feature)
        terms.append(names + [None] * feature["missing"])

    def draw_term(options):
        return rng.choice(options[-2:] if rng.random() < 0.8 else options)

    rules = {}
    for _ in range(rng.choice([1, 10, 150])):
        conditions = {
            feature["name"]: draw_term(options)
            for feature, options in zip(features, terms, strict=True)
            if is_grid or rng.random() < 0.7
        }
        weight = rng.choice([1, 1, 0.5, 0.25, 0]) if seed % 2 else rng.random()
        rules[str(conditions)] = {"if": conditions, "then": rng.randrange(3), "weight": weight}

    def draw_value(feature, term):
        if term is None or rng.random() < 0.02:
            return None
        if "categories" in feature:
            return term if rng.random() < 0.97 else type(term)(999)
        shape = feature["labels"][term]
        return (shape[1] if isinstance(shape, list) else shape) + draw_number(-2, 2)

    examples = []
    for rule in rng.choices(list(rules.values()), k=25):
        near = [
            rule["if"].get(feature["name"], options[0])
            if rng.random() < 0.9
            else draw_term(options)
            for feature, options in zip(features, terms, strict=True)
        ]
        examples.append(list(map(draw_value, features, near, strict=True)))
    document = {"features": features, "classes": [0, 1, 2], "rules": list(rules.values())}
    document["t_norm"] = rng.choice(["product", "minimum"])
    return document, [row for row in examples if any(item is not None for item in row)]


def add_groups_and_bells(document, seed):
    """Widen some conditions into groups, or make the labels bells, or both."""
    rng = random.Random(seed)
    has_groups, has_bells = seed % 5 < 3, seed % 5 > 1
    for feature in document["features"]:
        name, missing = feature["name"], feature["missing"]
        if "labels" in feature:
            partition = {
                key: peak for key, peak in feature["labels"].items() if key.startswith("l")
            }
            feature |= {
                "labels": partition,
                "reach": rng.choice([1, 1.5, 3]) if has_bells else None,
            }
        for conditions in (rule["if"] for rule in document["rules"] if name in rule["if"]):
            if conditions[name] in ("wide", "steep"):
                conditions[name] = "l0"
            if has_groups and rng.random() < 0.5 and "labels" in feature:
                first, last = sorted(rng.choices(list(partition), k=2))
                conditions[name] = {"from": first, "to": last, "missing": missing and seed < 200}
            elif has_groups and rng.random() < 0.5 and "categories" in feature:
                categories = {*rng.choices(feature["categories"], k=2), conditions[name]}
                categories = sorted(categories, key=str)
                conditions[name] = categories if rng.random() < 0.5 else {"not": categories}
    document["rules"] = list({str(rule["if"]): rule for rule in document["rules"]}.values())
    return document
