from dataclasses import asdict, replace
from typing import Annotated

import pytest
from pydantic import Field

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.validation import validated_dataclass


@validated_dataclass
class Range:
    low: Annotated[float, Field(ge=0)] = 0
    high: float = 1

    def __post_init__(self):
        if self.low > self.high:
            raise InputError("low is above high.")


def test_creates_frozen_dataclass():
    assert asdict(replace(Range(0.5), high=2)) == {"low": 0.5, "high": 2}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"low": -1}, r"^low: .*greater than or equal to 0, got -1\.$"),
        ({"high": float("nan")}, "^high: .*finite"),
        ({"low": 2}, r"^low is above high\.$"),
        ({"middle": 1}, "^middle: Unexpected"),
    ],
)
def test_rejects_invalid_field_value(values, message):
    with pytest.raises(InputError, match=message):
        Range(**values)
