"""Conversion of users' arguments to what the core takes."""

import operator
from collections.abc import Iterable
from typing import Any

Weights = list[list[float]]


class Normalized(list[list[float]]):
    """Rows of w·N. The type tells Report.assert_weights that they are not raw."""


def integers(operation: str, name: str, values: Iterable[Any]) -> list[int]:
    """Takes lists, ranges, arrays and tensors."""
    try:
        result = [operator.index(value) for value in values]
    except TypeError as error:
        raise TypeError(f"{operation}: {name} must be a list of integers ({error}).") from None
    for i, value in enumerate(result):
        if abs(value) >= 2**31:
            raise ValueError(f"{operation}: {name}[{i}] is {value}, which is far too large.")
    return result


def rows(operation: str, values: Iterable[Iterable[Any]]) -> Weights:
    try:
        return [[float(value) for value in row] for row in values]
    except TypeError as error:
        raise TypeError(
            f"{operation}: the weights must be one row of numbers per sequence ({error})."
        ) from None
