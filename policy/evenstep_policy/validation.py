"""Checks a user's file against a pydantic schema, and words the first fault as "got, need".

Import this, and any schema, only in the function that reads the file: a server without one starts without pydantic.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, TypeAdapter, ValidationError, WrapValidator, model_validator

from evenstep_policy.errors import InvalidInput
from evenstep_policy.json_files import unknown_key
from evenstep_policy.values import check_number

T = TypeVar("T")

# By pydantic's type of error.
_NEEDS = {"model_type": "a JSON object", "too_short": "a longer list", "bool_type": "true or false"}


class Fault(ValueError):
    """What a validator raises to word a fault itself. `key` is relative to the value that it checks."""

    def __init__(self, problem: str, key: str = "") -> None:
        super().__init__(problem)
        self.key = key


class Schema(BaseModel):
    """A JSON object. Null counts as absent, an unknown key is refused, and text is never taken for a number."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _stated(cls, content: Any) -> Any:
        if not isinstance(content, Mapping):
            return content
        refuse_unknown(content, list(cls.model_fields))
        return {key: value for key, value in content.items() if value is not None}


def validated(schema: type[T], content: Any, path: str = "") -> T:
    """Returns `content` as `schema`, or raises `InvalidInput` with the path of the key at fault, under `path`."""
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
    context, steps = fault.get("ctx", {}), fault["loc"]
    if isinstance(own := context.get("error"), Fault):
        problem, steps = str(own), (*steps, own.key)
    elif fault["type"] == "missing":
        problem = "missing"
    else:
        need = _NEEDS.get(fault["type"], fault["msg"].removeprefix("Input should be "))
        if "expected" in context:
            need = "one of " + context["expected"].replace("'", "").replace(" or ", ", ")
        problem = f"got {fault['input']!r:.60}, need {need}"
    path += "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in steps if step != "")
    raise InvalidInput(path.removeprefix("."), problem)


def refuse_unknown(content: Mapping[str, Any], known: list[str], prefix: str = "") -> None:
    if stray := [key for key in content if key not in known]:
        raise Fault(unknown_key(stray[0], known), prefix + stray[0])


def need(words: str) -> WrapValidator:
    """For `Annotated`: says what is needed, in place of pydantic's words for anything wrong with the value."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise Fault(f"got {value!r:.60}, need {words}") from None

    return WrapValidator(check)


def number(low: float, high: float, whole: bool = False) -> PlainValidator:
    """For `Annotated`: a number within bounds. 3.0 is whole, as some programs write it, and true is no number."""
    return PlainValidator(lambda value: checked_number(value, low, high, whole))


def checked_number(value: Any, low: float, high: float, whole: bool = False) -> float:
    try:
        return check_number("", value, low, high, whole)
    except InvalidInput as error:
        raise Fault(error.problem) from None
