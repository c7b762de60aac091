"""The throughput of one Ray actor, on a local Ray that this starts and stops."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from torchrl.data import LazyTensorStorage, RayReplayBuffer

import trajsampling as ts

from .jobs import Results, sequence
from .timing import Contender, race
from .workload import BATCH, Stream, wrong_in


def ray_actor(peers: Any) -> Results:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    try:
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
    finally:
        ray.shutdown()
