"""NumPy's random numbers, under the control of torch's seed."""

import numpy as np
import torch

from ..index.internals import state_words


class Seeder:
    """A NumPy generator, ``rng``, that torch seeds anew for each sample.

    Torch writes straight into its state, since NumPy's own setter takes twice as long.
    """

    def __init__(self) -> None:
        self.rng = np.random.Generator(bits := np.random.SFC64(0))
        self._words = state_words(bits)
        with torch.inference_mode(False):  # It is written to later, in any mode.
            self._state = torch.from_numpy(self._words[:4])

    def reseed(self, generator: torch.Generator | None) -> None:
        """Make all that ``rng`` draws next depend on ``generator``, or on torch's global one."""
        if generator is not None and generator.device.type == "cuda":
            # Its seed and offset live on the host; reading its numbers back would synchronise.
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
            self.rng.bit_generator.state = np.random.SFC64([generator.initial_seed(), offset]).state
            return
        self._state.random_(-(2**63), None, generator=generator)  # These bounds give all 64 bits.
        self._words[4] = 0
