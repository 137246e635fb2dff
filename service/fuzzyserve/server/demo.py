"""The models that `serve --demo` serves.

`iris.csv` has the petal measurements of R. A. Fisher's iris data (1936), with the values that
scikit-learn ships.
"""

import json
import shlex
from collections.abc import Mapping
from importlib.resources import files
from pkgutil import resolve_name
from typing import NamedTuple
from urllib.parse import urlencode

import polars as pl

from fuzzyserve.errors import ConflictError
from fuzzyserve.server.demo_loans import TARGET, generate_loans
from fuzzyserve.store.catalog import Provenance
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from ruleengine.core.learner import Learner
from ruleengine.core.model import OnlineModel
from ruleengine.core.registry import METHODS
from ruleengine.drift.training import fit_with_distributions

DEMO_KINDS = tuple(METHODS[name].kind or "" for name in ("chi", "hamming", "additive"))

_LOAN_COUNT = 4000
_IRIS_EXAMPLE = {"petal_length": 4.4, "petal_width": 1.4}
_LOAN_EXAMPLE = {
    "age": 23,
    "income": 2400,
    "amount": 20000,
    "months": 36,
    "credit_score": None,
    "late_payments": 0,
    "job": "freelance",
    "housing": "owner",
}


class DemoRequest(NamedTuple):
    """A request to /classify."""

    parameters: dict[str, str]
    features: Mapping[str, object]


def install_demo_models(store: ModelStore) -> list[DemoRequest]:
    """Store a rule base, a Hamming model and an additive model, and return requests for them."""
    # First, so that on a first start its kernels compile in parallel with those for prediction.
    additive_model = _fit_model("additive", generate_loans(_LOAN_COUNT), TARGET, max_conditions=2)
    iris = pl.read_csv(files("fuzzyserve.server").joinpath("iris.csv").read_bytes())
    rule_base = _fit_model(
        "chi", iris, "species", labels=5, partition="quantile", features="all", weights="own-cell"
    )
    rule_base_name = _install_model(store, rule_base, "default", "demo")
    hamming_model = _fit_model("hamming", iris, "species", radius=1, bits=6)
    hamming_name = _install_model(store, hamming_model, "hamming", "demo-hamming")
    additive_name = _install_model(store, additive_model, "credit", "demo-credit")
    iris_parameters = {} if rule_base_name == "default" else {"model": rule_base_name}
    return [
        DemoRequest(iris_parameters | {"alongside": hamming_name}, _IRIS_EXAMPLE),
        DemoRequest({"model": additive_name}, _LOAN_EXAMPLE),
    ]


def _fit_model(method: str, table: pl.DataFrame, target: str, **parameters: object) -> OnlineModel:
    learner: Learner = resolve_name(METHODS[method].learner)(**parameters)
    model = fit_with_distributions(learner, table.drop(target), table[target], None, False, str)
    return model.to_online_model()


def _install_model(
    store: ModelStore, model: OnlineModel, preferred_name: str, fallback_name: str
) -> str:
    """Store `model` under the first unused name, and return that name.

    An active model with the same inputs counts as already installed. Nothing is overwritten.
    """
    for name in (preferred_name, fallback_name):
        catalog = store.get_catalog(name)
        if not catalog.versions:
            with store.stage_table(name, ModelSnapshot.from_model(model)) as staged_table:
                store.add_version(staged_table, activate=True, provenance=Provenance(is_demo=True))
            return name
        if catalog.active_version:
            manifest = store.get_manifest(catalog.get_table_keys(catalog.active_version))
            if manifest.input_names == model.manifest.input_names:
                return name
    raise ConflictError(
        f"the names {preferred_name!r} and {fallback_name!r} are both taken by other models"
    )


def format_curl_command(url: str, request: DemoRequest, needs_token: bool) -> str:
    query = urlencode({"explain": "true"} | request.parameters)
    body = json.dumps({"features": request.features})
    command = shlex.join(["curl", f"{url}/classify?{query}", "-d", body])
    if needs_token:
        command += ' -H "Authorization: Bearer $FUZZYSERVE_CLASSIFY_TOKEN"'
    return command
