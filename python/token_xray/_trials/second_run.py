"""Runs a step again with a large gradient where the core asks for that, to judge its clipping."""

from collections.abc import Callable
from typing import TypeVar

from token_xray import _core
from token_xray._ranks.rank_states import RankFailure

# The `shrink` and `gain` of the core's Amplification, which can be sent to another process.
Amplification = tuple[float | None, float]
Result = TypeVar("Result", _core.Report, _core.Update, _core.Epoch)
_UNAMPLIFIED: Amplification = (None, 1)


def judged_readings(
    first: list[_core.Reading], run: Callable[[Amplification], list[_core.Reading]]
) -> list[_core.Reading]:
    __tracebackhide__ = True
    if (amplification := _core.second_run(first)) is None:
        return first
    try:
        second = run((amplification.shrink, amplification.gain))
    except RankFailure:
        raise
    except Exception as error:
        return _core.judge_clipping(first, [], f"{type(error).__name__}: {error}")
    return _core.judge_clipping(first, second)


def with_clipping_judged(run: Callable[[Amplification], Result]) -> Result:
    __tracebackhide__ = True
    first = run(_UNAMPLIFIED)
    readings = judged_readings(
        _core.readings_of(first), lambda large: _core.readings_of(run(large))
    )
    return _core.with_readings(first, readings)
