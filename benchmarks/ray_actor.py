"""The throughput of one Ray actor."""

from __future__ import annotations

from functools import partial
from typing import Any

from torchrl.data import LazyTensorStorage, RayReplayBuffer

import trajsampling as ts

from .jobs import Results, sequence
from .local_ray import local_ray
from .timing import Contender, race
from .workload import BATCH, Stream, wrong_in


def ray_actor(peers: Any) -> Results:
    with local_ray():
        rb = RayReplayBuffer(
            replay_buffer_cls=ts.ReplayBuffer,
            storage=partial(LazyTensorStorage, 10**6),
            sample_unit=sequence(),
            batch_size=BATCH,
            remote_config={"num_cpus": 1},
        )
        stream = Stream()
        contenders = {
            "write 64 records": Contender(rb.extend, partial(stream.take, 8)),
            "write 4,096 records": Contender(rb.extend, partial(stream.take, 512)),
            "sample 64 windows": Contender(lambda _: rb.sample(), wrong=wrong_in),
        }
        yield "One Ray actor", race(contenders, turn=0.1)
        rb.close()
