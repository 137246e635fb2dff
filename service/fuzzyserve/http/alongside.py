"""The `alongside` query parameter: additional models that receive a request's examples."""

from pydantic import Field

from fuzzyserve.errors import NotFoundError
from fuzzyserve.http.schemas import ModelOption
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.predictor import Predictor
from fuzzyserve.store.keys import validate_model_name
from ruleengine.utils.errors import InputError, format_value

MAX_ALONGSIDE_MODELS = 8


class AlongsideOptions(ModelOption):
    alongside: list[str] = Field(
        default=[],
        description="Additional models for the same examples, repeated or comma-separated",
    )

    def parse_alongside_names(self) -> tuple[str, ...]:
        """Return the validated model names, in order and without duplicates."""
        names = dict.fromkeys(name for value in self.alongside for name in value.split(","))
        if len(names) > MAX_ALONGSIDE_MODELS:
            raise InputError(f"alongside takes at most {MAX_ALONGSIDE_MODELS} models", "alongside")
        if self.model in names:
            raise InputError(f"{format_value(self.model)} cannot run alongside itself", "alongside")
        return tuple(validate_model_name(name, "alongside") for name in names)


def get_alongside_predictor(manager: ModelManager, name: str) -> Predictor:
    """Return the predictor of `name`, or raise `NotFoundError` for the field `alongside`."""
    try:
        return manager.get_predictor(name)
    except NotFoundError as error:
        raise NotFoundError(str(error), "alongside") from None
