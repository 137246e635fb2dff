"""An additive model of the demo's loans, with a policy that declines at a 30% risk."""

from functools import cache

from fuzzyserve.server.demo_loans import TARGET, generate_loans
from ruleengine import AdditiveClassifier
from tests.support.datasets import serialize_estimator

LOAN_POLICY = {
    "rules": [
        {"name": "minor", "if": {"age": {"lt": 18}}, "then": "decline"},
        {"name": "high-risk", "probability": {"defaulted": {"gte": 0.3}}, "then": "decline"},
    ],
    "default": "approve",
}


def generate_applications(row_count, seed=1):
    """Return the features and the classes, as lists."""
    table = generate_loans(row_count, seed)
    return table.drop(TARGET).to_dicts(), table[TARGET].to_list()


@cache
def fit_loan_model(row_count=2000, max_conditions=2):
    table = generate_loans(row_count)
    estimator = AdditiveClassifier(max_conditions=max_conditions)
    return serialize_estimator(estimator.fit(table.drop(TARGET), table[TARGET]))


def put_policy(server, policy, name="default"):
    server.admin_client.put(f"/admin/models/{name}/policy", json=policy).raise_for_status()


def find_declined_payer(server):
    """Return an application that the policy declines although its class is "repaid"."""
    for features in generate_applications(300)[0]:
        answer = server.post_classify(features).json()
        if (answer["class"], answer["decided_by"]) == ("repaid", "high-risk"):
            return features
    raise AssertionError("no application has a risk from 30% to 50%")
