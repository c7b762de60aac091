"""The compiled loops that only the fused way has. The general way does the same on tensors."""

import numpy as np

from ..index.compiled import FlagRows, Flags, Float32Rows, Floats, IntRows, Ints, kernel, touch
from ..index.runs import place, warm
from ..index.state import State


@kernel
def along(state: State, places: IntRows, offsets: Ints, slots: Ints, outside: Flags) -> None:
    """The slot so many steps from each record, or the nearest of its run if that is ``outside``.

    ``places`` is what ``runs.locate`` has found, so no label is looked up again.
    """
    for at in range(len(slots)):
        offset = min(max(offsets[at], -places[1, at]), places[2, at])
        slots[at], outside[at] = places[4, at] + offset, offset != offsets[at]
        touch(state.pool, slots[at])
    for at in range(len(slots)):
        slots[at] = state.pool[slots[at]]


@kernel
def reach(
    state: State, slots: Ints, discounts: Floats, stops: Flags, lasts: Ints, counts: Ints
) -> None:
    """For ``NStep``: the last record that each one reaches, and the number of steps to it.

    ``discounts`` has one number for each of the ``n`` steps, and is negative after that.
    """
    warm(state, slots)
    for record, slot in enumerate(slots):
        _, _, position, _, after = place(state, slot)
        ahead = 0
        while ahead < after and discounts[ahead + 1] >= 0:
            if len(stops) and stops[state.pool[position + ahead]]:
                break
            ahead += 1
        lasts[record], counts[record] = state.pool[position + ahead], ahead + 1


@kernel
def discount(
    state: State,
    slots: Ints,
    discounts: Floats,
    counts: Ints,
    rows: Ints,
    rewards: Float32Rows,
    out: Float32Rows,
) -> None:
    """For ``NStep``: the discounted sum of so many rewards from each record on.

    ``rows`` has each record's row of ``rewards``. Within a run, rows are as far apart as slots.
    """
    for record, slot in enumerate(slots):
        position, gap = place(state, slot)[2], rows[record] - slot
        for column in range(rewards.shape[1]):
            total = 0.0
            for ahead in range(counts[record]):
                weight = np.float32(discounts[ahead])
                if weight > 0:
                    row = state.pool[position + ahead] + gap
                    total += np.float64(rewards[row, column] * weight)
            out[record, column] = total


@kernel
def fence(marks: FlagRows, steps: Ints, stored: Flags, as_slices: bool, flags: FlagRows) -> None:
    """The rows of ``flags`` are is_init, and the next is_init, done, terminated and truncated.

    ``stored`` says which of them the records have. ``marks`` says where windows open and close.
    ``as_slices`` is as in a ``Plan``.
    """
    has_init, has_next_init, has_terminated, has_truncated = (
        stored[0],
        stored[1],
        stored[3],
        stored[4],
    )
    opens, closes = marks[0], marks[1]
    init, next_init, done, terminated, truncated = flags[0], flags[1], flags[2], flags[3], flags[4]
    # One loop for each flag, and operators without branches, let the compiler use vectors.
    fenced = not as_slices
    if not has_init:
        for at in range(len(steps)):
            init[at] = steps[at] == 0
    for at in range(len(steps)):
        init[at] |= opens[at]
    for at in range(len(steps)):
        next_init[at] = (fenced & opens[at]) | (has_next_init & next_init[at])
    if not has_terminated:
        for at in range(len(steps)):
            terminated[at] = fenced & (done[at] > (has_truncated & truncated[at]))
    for at in range(len(steps)):
        truncated[at] = (has_truncated & truncated[at]) | (closes[at] > (fenced & terminated[at]))
    for at in range(len(steps)):
        done[at] |= closes[at]
