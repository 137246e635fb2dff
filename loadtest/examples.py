"""Random valid feature values for any model, generated from its `/metadata`."""

import random
from typing import Any


def generate_random_features(metadata: dict[str, Any]) -> dict[str, Any]:
    return {feature["name"]: _generate_random_value(feature) for feature in metadata["features"]}


def _generate_random_value(feature: dict[str, Any]) -> Any:
    if feature["type"] == "continuous":
        return random.uniform(feature["low"], feature["high"])
    if feature["type"] == "date":
        return feature["example"]
    return random.choice(feature["categories"] or [None])
