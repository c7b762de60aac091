import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trajsampling.store.gather import Gather

ROWS = [((), "?"), ((1,), "f4"), ((), "i8"), ((3,), "i2"), ((0,), "f4"), ((2, 900), "u1")]
RNG = np.random.default_rng(0)
VIEWS = {str(n): RNG.integers(99, size=(40, *row)).astype(t) for n, (row, t) in enumerate(ROWS)}


@given(st.integers(0, 39), st.lists(st.sampled_from([0, 0, 1, 1, 1, -1, 7]), max_size=90))
def test_any_stretches_and_repeats_equal_plain_indexing(first, jumps):
    for moves in (jumps, [3 * jump + 2 for jump in jumps]):
        slots = (first + np.cumsum(moves, dtype=np.int64)) % 40
        for key, tensor in Gather(VIEWS)(slots).items():
            assert np.array_equal(tensor.numpy(), VIEWS[key][slots])


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "f2", "f4", "c8"])
def test_megabytes_of_wide_rows_equal_plain_indexing(dtype):
    views = VIEWS | {"wide": RNG.integers(2, size=(40, 3, 700)).astype(dtype)}
    slots = RNG.integers(40, size=(600, 2))
    for key, tensor in Gather(views)(slots).items():
        assert np.array_equal(tensor.numpy(), views[key][slots])


@pytest.mark.parametrize("before", [2, 2000])
@pytest.mark.parametrize("slot", [-1, 40, 2**62])
def test_a_slot_outside_is_refused(slot, before):
    with pytest.raises(IndexError, match="outside"):
        Gather(VIEWS)(np.array([*[0] * before, slot]))
