"""Exact windows of steps from a TorchRL replay buffer, whatever order they were written in."""

import importlib as _importlib
import typing as _typing

from . import toy
from ._audit import AuditReport, audit
from ._buffer import ReplayBuffer
from ._frames import FrameStack
from ._geometric import GeometricTrajectoryWindowSampler
from ._index import TrajectoryIndex
from ._priorities import PrioritizedSampler
from ._reshape import as_windows, last_step, windowed
from ._samplers import RandomSampler, SamplerWithoutReplacement
from ._sequence import Sequence, Trajectory
from ._slices import SliceSampler, SliceSamplerWithoutReplacement
from ._steps import Goal, NStep, Transition
from ._units import Anchors, SampleUnit, Window

if _typing.TYPE_CHECKING:
    from . import plot

__version__ = "0.1.0"

__all__ = [
    "Anchors",
    "AuditReport",
    "FrameStack",
    "GeometricTrajectoryWindowSampler",
    "Goal",
    "NStep",
    "PrioritizedSampler",
    "RandomSampler",
    "ReplayBuffer",
    "SampleUnit",
    "SamplerWithoutReplacement",
    "Sequence",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Trajectory",
    "TrajectoryIndex",
    "Transition",
    "Window",
    "as_windows",
    "audit",
    "last_step",
    "plot",
    "toy",
    "windowed",
]


def __getattr__(name: str) -> _typing.Any:
    if name == "plot":  # On first use, so that collectors' workers never import matplotlib.
        return _importlib.import_module(".plot", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
