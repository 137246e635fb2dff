import json

import pytest
from pydantic import ValidationError

from ruleengine.rules.settings import RuleSettings


@pytest.mark.parametrize("mode", ["python", "json"])
def test_settings_keep_key_order_number_types_and_unknown_keys(mode):
    learning = {"held_out": None, "note": [1], "class_weights": [1, 2.0], "weights": "winner"}
    settings = RuleSettings(learning=learning).copy_with(max_rules=3)
    assert json.dumps(settings.model_dump(mode=mode)["learning"]) == json.dumps(learning)


@pytest.mark.parametrize(
    "learning", [[], {"weights": 1}, {"class_weights": ["1"]}, {"unused": []}, {"held_out": {}}]
)
def test_settings_reject_malformed_training_info(learning):
    with pytest.raises(ValidationError, match="learning"):
        RuleSettings(learning=learning)
