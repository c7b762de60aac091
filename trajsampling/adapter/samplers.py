"""Every use of a private attribute of TorchRL's samplers. Each has a test."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, Sampler

from ..index.arrays import Array


def priority_masses(sampler: PrioritizedSampler, slots: torch.Tensor) -> torch.Tensor:
    if sampler._sum_tree is None:  # It has yet to see a storage.
        return torch.zeros(len(slots), dtype=torch.float64)
    return torch.as_tensor(sampler._sum_tree[slots.to(sampler.device)]).cpu().double().reshape(-1)


def from_masses(masses: torch.Tensor, alpha: float, eps: float) -> Array:
    """The priorities that TorchRL's sampler holds as these masses."""
    return (masses.double().numpy() ** (1 / alpha) - eps).clip(0)


def exponent_and_floor(sampler: PrioritizedSampler) -> tuple[float, float]:
    return sampler.alpha, sampler._eps


def forget_highest_priority(sampler: Sampler) -> None:
    """TorchRL's ``loads`` fails on a sampler that has the highest priority of an earlier load."""
    if isinstance(sampler, PrioritizedSampler):
        sampler._max_priority = None


def start_afresh(sampler: Sampler) -> None:
    sampler._empty()


def draw_from(sampler: Sampler, generator: torch.Generator | None) -> None:
    sampler._rng = generator


def limit_prefetch(sampler: Sampler, batches: int) -> None:
    sampler._remaining_batches = batches


def generator_of(sampler_or_buffer: Any) -> torch.Generator | None:
    return sampler_or_buffer._rng


class SamplerBase(Sampler):
    """TorchRL's sampler, with its private hooks under names of our own."""

    _names_time = False

    def reset(self) -> None:
        """Drop what was learned of the storage."""

    def _empty(self) -> None:
        self.reset()

    def _set_sample_names(self, data: Any) -> Any:
        if self._names_time and isinstance(data, TensorDictBase):
            data.names = [None, "time"]
        return data
