"""Frozen dataclasses validated by pydantic."""

import functools
from typing import Any, cast, dataclass_transform

import pydantic

from cascade_hqp.core.errors import InputError


@dataclass_transform(frozen_default=True)
def validated_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that raises `InputError` for a value outside its field's annotation."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    validated: Any = pydantic.dataclasses.dataclass(cls, frozen=True, config=config)
    initialize = validated.__init__

    @functools.wraps(initialize)
    def initialize_and_validate(self: T, *args: Any, **kwargs: Any) -> None:
        try:
            initialize(self, *args, **kwargs)
        except pydantic.ValidationError as error:
            raise InputError(" ".join(map(_format_validation_error, error.errors()))) from error

    validated.__init__ = initialize_and_validate
    return cast(type[T], validated)


def _format_validation_error(problem: Any) -> str:
    if problem["type"] == "value_error":  # Raised by our own validator, with a complete message.
        return str(problem["ctx"]["error"])
    name = ".".join(map(str, problem["loc"]))
    received = "" if problem["type"] == "missing" else f", got {problem['input']!r:.60}"
    return f"{name}: {problem['msg']}{received}."
