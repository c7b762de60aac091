"""One priority for each slot, and how a batch's errors become priorities."""

from .compiled import Flags, Floats, Ints, kernel
from .state import State, note

PER = ("anchor", "sequence", "transition")
_ANCHOR, _SEQUENCE, _TRANSITION = range(3)
FLAT = 0  # Windows follow each other, and each one's learning region starts with its anchor.
BY_ANCHOR = -1  # A window is all that has one anchor, and the batch is sorted by anchor.
BAD_ERROR, NOT_WHOLE = -1, -2  # The second says that the windows are not where length says.
TOO_LARGE = 1e100
COUNT = 2**22 - 1  # the bits of a batch's index_generation that count a slot's overwrites
BAD_PRIORITY = (
    "A priority is NaN, infinite (1e100 or more) or negative, so nothing was changed. "
    "Priorities are error magnitudes: check that the loss has not diverged."
)


@kernel
def set_priorities(state: State, slots: Ints, values: Floats) -> None:
    """A slot that is named twice takes the larger value."""
    for at, slot in enumerate(slots):  # Logged first: a kill here leaves no follower behind.
        note(state, ~slot)
        state.priorities[slot] = values[at]
    for at, slot in enumerate(slots):
        state.priorities[slot] = max(state.priorities[slot], values[at])
        state.priorities[-1] = max(state.priorities[-1], values[at])


@kernel
def from_errors(
    state: State,
    slots: Ints,
    anchors: Ints,
    generations: Ints,
    learning: Flags,
    errors: Floats,
    length: int,
    per: int,
    eta: float,
    targets: Ints,
    values: Floats,
) -> int:
    """The slots whose priority a batch sets, and the values. Overwritten slots are left out.

    ``length`` is that of a window, ``FLAT``, or ``BY_ANCHOR``. Returns the number of slots,
    ``BAD_ERROR``, or ``NOT_WHOLE``.
    """
    count, at = 0, 0
    while at < len(slots):
        anchor, size, total, largest = -1, 0, 0.0, 0.0
        has_anchor = anchor_stale = any_stale = False
        end = at + length if length > 0 else len(slots)
        while at < end:
            if not len(learning) or learning[at]:
                slot, error, own = slots[at], errors[at], slots[at] == anchors[at]
                if size and (anchors[at] != anchor or (own and length == FLAT)):
                    if length > 0:
                        return NOT_WHOLE
                    break
                if min(slot, anchors[at]) < 0 or max(slot, anchors[at]) >= len(state.labels):
                    raise IndexError("An index lies outside the storage. Pass a sampled batch.")
                if not error < TOO_LARGE:
                    return BAD_ERROR
                # Of a window that has its anchor's row, only that row's generation counts.
                stale = False
                if len(generations) and (own or per == _TRANSITION or not has_anchor):
                    stale = (state.labels[slot].generation ^ generations[at]) & COUNT != 0
                if not stale and (per == _TRANSITION or (per == _ANCHOR and own)):
                    targets[count], values[count] = slot, error
                    count += 1
                anchor = anchor if size else anchors[at]
                size, total, largest = size + 1, total + error, max(largest, error)
                has_anchor, any_stale = has_anchor or own, any_stale or stale
                anchor_stale = anchor_stale or (own and stale)
            at += 1
        if per == _SEQUENCE and size and not has_anchor and length != BY_ANCHOR:
            return NOT_WHOLE
        if per == _SEQUENCE and size and not (anchor_stale if has_anchor else any_stale):
            targets[count], values[count] = anchor, eta * largest + (1 - eta) * (total / size)
            count += 1
    return count
