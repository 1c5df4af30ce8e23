"""The statistics behind `diagnose`. They know nothing of robots, so problems with known answers can check them."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize


def gradient(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    learners = [parameter for parameter in parameters if parameter.requires_grad]
    parts = torch.autograd.grad(loss, learners, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def mean_gradient(estimate: Callable[[int], Tensor], samples: int, chunk: int = 1024) -> Tensor:
    """One estimate from `samples` samples, made a chunk at a time so that memory stays small."""
    sizes = [min(chunk, samples - start) for start in range(0, samples, chunk)]
    total = estimate(sizes[0]) * sizes[0]
    for size in sizes[1:]:
        total += estimate(size) * size
    return total / samples


def pairwise_cosine(estimates: Tensor) -> float:
    """The mean cosine between different rows."""
    unit = normalize(estimates.double(), dim=1)
    return ((unit.sum(0).square().sum() - unit.square().sum()) / (len(unit) * (len(unit) - 1))).item()


def cosine_to(reference: Tensor, estimates: Tensor) -> float:
    return (normalize(estimates.double(), dim=1) @ normalize(reference.double(), dim=0)).mean().item()


def horizon(gamma: float) -> int:
    """The steps that hold 99% of a discounted return's weight."""
    return math.ceil(math.log(0.01) / math.log(gamma)) if gamma else 1


def discounted_return(rewards: np.ndarray, terminal: np.ndarray, gamma: float) -> float:
    """Up to the first terminal step. Without one, the reward at the horizon goes on for ever; short of it, NaN."""
    end = terminal.argmax() + 1 if terminal.any() else horizon(gamma)
    if end > len(rewards):
        return math.nan
    tail = 0 if terminal.any() else rewards[end - 1] * gamma**end / (1 - gamma)
    return float(rewards[:end] @ gamma ** np.arange(end) + tail)


def likelihood_ratio_variance(scores: Tensor, returns: Tensor, baseline: Tensor | float) -> float:
    """The variance of ∇log π(a|s) (R - b(s)) for one sample, summed over parameters. `scores` holds the ∇log π."""
    return (scores * (returns - baseline)[:, None]).var(0).sum().item()


def angles(f: Tensor, phi: Tensor) -> Tensor:
    return torch.cosine_similarity(f, phi).clamp(-1, 1).arccos().rad2deg()


def latent_spectrum(f: Tensor, phi: Tensor) -> Tensor:
    """The singular values of the table fᵢᵀφⱼ, as shares of their sum. No change of latent basis alters them."""
    values = torch.linalg.svdvals(torch.linalg.qr(f.double()).R @ torch.linalg.qr(phi.double()).R.T)
    return values / values.sum()


def effective_rank(shares: Tensor) -> float:
    """The number of equal shares that has the same entropy."""
    return torch.special.entr(shares).sum().exp().item()
