"""Times contenders in turns, so that the machine's noise falls on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Contender:
    run: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None  # untimed; its result is given to `run`
    wrong: Callable[[Any], float] | None = None  # the share of wrong windows in a result


def race(
    contenders: dict[str, Contender], *, rounds: int = 15, turn: float = 0.04
) -> dict[str, Any]:
    """Microseconds per call. In each round, each contender runs for ``turn`` seconds or once."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    wrong: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(-1, rounds):  # Round -1 warms up.
        for name, contender in contenders.items():
            spent = 0.0
            while spent < turn:
                argument = contender.prepare()
                start = time.perf_counter()
                result = contender.run(argument)
                spent += (took := time.perf_counter() - start)
                if number >= 0:
                    times[name].append(took * 1e6)
            if contender.wrong:
                wrong[name].append(contender.wrong(result))
    figures = {}
    for name, calls in times.items():
        spread = np.percentile(calls, [25, 50, 75, 99, 100]).round(1).tolist()
        figures[name] = dict(zip(("p25", "median", "p75", "p99", "max"), spread, strict=True))
        figures[name] |= {
            "calls": len(calls),
            "wrong": float(np.mean(wrong[name])) if wrong[name] else None,
        }
    return figures
