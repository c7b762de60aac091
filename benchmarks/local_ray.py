"""A Ray on this machine alone: loopback only, no dashboard, no usage statistics."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def offline_environment() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the cloud providers' metadata addresses where it is running,
        # even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with patch.dict(os.environ, settings, HOME=home):
            yield


@contextmanager
def local_ray() -> Iterator[None]:
    with offline_environment():
        import ray
        from ray._private import ray_constants

        # Ray reads the variable on import, and TorchRL has imported it already.
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
            try:
                yield
            finally:
                ray.shutdown()
