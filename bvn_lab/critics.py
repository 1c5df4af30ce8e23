"""The critics that the paper compares, and its best-known successor. Each fits any script's `main(args, critic)`."""

import torch
from torch import Tensor, nn

import ddpg_her_bvn
import ddpg_her_mlp
from ddpg_her_bvn import Args, mlp


class TwoStreams(nn.Module):
    """f and φ each read some of (s)tate, (a)ction and (g)oal; `combine` makes Q of their outputs."""

    hidden_dim = ddpg_her_bvn.Critic.hidden_dim
    inputs = "sa", "sg"

    def __init__(self, state_dim: int, action_dim: int, goal_dim: int, args: Args) -> None:
        super().__init__()
        dims = {"s": state_dim, "a": action_dim, "g": goal_dim}
        self.f, self.phi = (mlp(sum(dims[x] for x in xs), args.hidden_dim, args.latent_dim) for xs in self.inputs)

    def combine(self, f: Tensor, phi: Tensor) -> Tensor:
        return (f * phi).sum(-1)

    def forward(self, state: Tensor, action: Tensor, goal: Tensor) -> Tensor:
        values = {"s": state, "a": action, "g": goal}
        f_input, phi_input = (torch.cat([values[x] for x in xs], -1) for xs in self.inputs)
        return self.combine(self.f(f_input), self.phi(phi_input))


class LowRank(TwoStreams):
    """f(s, a)ᵀφ(g), from Schaul et al., 2015."""

    inputs = "sa", "g"


class ActionInPhi(TwoStreams):
    """f(s, a)ᵀφ(a, g)."""

    inputs = "sa", "ag"


class GoalInF(TwoStreams):
    """f(s, a, g)ᵀφ(g)."""

    inputs = "sag", "g"


class Distance(TwoStreams):
    """-‖f(s, a) - φ(s, g)‖. The paper's best has --latent-dim 3."""

    def combine(self, f: Tensor, phi: Tensor) -> Tensor:
        return -(f - phi).norm(dim=-1)


class Linear(TwoStreams):
    """wᵀf(s, a) + vᵀφ(s, g)."""

    def __init__(self, state_dim: int, action_dim: int, goal_dim: int, args: Args) -> None:
        super().__init__(state_dim, action_dim, goal_dim, args)
        self.head = nn.Linear(2 * args.latent_dim, 1)

    def combine(self, f: Tensor, phi: Tensor) -> Tensor:
        return self.head(torch.cat([f, phi], -1)).squeeze(-1)


class MetricResidual(TwoStreams):
    """Minus a quasimetric between encodings of (s, a) and (s, g). Liu et al., https://arxiv.org/abs/2208.08133"""

    def __init__(self, state_dim: int, action_dim: int, goal_dim: int, args: Args) -> None:
        super().__init__(state_dim, action_dim, goal_dim, args)
        self.f, self.phi = self.f[:4], self.phi[:4]  # two hidden layers each, and a third in each shared head
        self.symmetric, self.asymmetric = (mlp(1, args.hidden_dim, args.latent_dim)[4:] for _ in range(2))

    def combine(self, f: Tensor, phi: Tensor) -> Tensor:
        gap = self.symmetric(f) - self.symmetric(phi)
        residual = (self.asymmetric(f) - self.asymmetric(phi)).relu().amax(-1)
        return -(gap.norm(dim=-1) / gap.shape[-1] ** 0.5 + residual)


CRITICS: dict[str, type[nn.Module]] = {
    "bvn": ddpg_her_bvn.Critic,
    "mlp": ddpg_her_mlp.Critic,
    "low-rank": LowRank,
    "action-in-phi": ActionInPhi,
    "goal-in-f": GoalInF,
    "distance": Distance,
    "linear": Linear,
    "mrn": MetricResidual,
}
