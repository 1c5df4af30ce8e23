"""What `diagnose` measures on one checkpoint. Each measurement yields rows of (measure, series, x, value)."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm, trange

from bvn_lab import estimators
from bvn_lab.runs import Run

type Row = tuple[str, str, float | str, float]
type Arrays = dict[str, np.ndarray]

OPPOSITE = {"Left": "Right", "Right": "Left", "Near": "Far", "Far": "Near"}
NOISE = 0.2  # the std that is added to a deterministic policy's action, to give it a likelihood
ENVS = 8


@dataclass
class Effort:
    """More is slower and more exact."""

    repeats: int = 20
    """independent gradient estimates of each size"""
    max_samples: int = 4096
    """the largest of those sizes; the reference gradient has 32 times as many"""
    probes: int = 40
    """states from which true returns are rolled out"""


class Subject:
    """A checkpoint's agent and buffer."""

    def __init__(self, run: Run) -> None:
        self.script, self.agent, self.args, self.env = run.script, run.agent, run.agent.args, run.env
        self.rng = np.random.default_rng(0)
        torch.manual_seed(0)
        pending = {name: x.numpy() for name, x in run.saved["steps"].items()}
        self.buffer = self.script.HERBuffer(self.args, self.script.probe_reward(self.env, pending))
        self.script.restore(run.saved, self.buffer)
        self.size = min(self.buffer.added, self.buffer.capacity)
        self.goal_range = self.buffer.sample(1, self.rng).goal_range

    def batch(self, size: int) -> tuple:
        return self.agent.normalize(self.buffer.sample(size, self.rng))

    def inputs(self, state: np.ndarray, goal: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.agent.inputs(torch.as_tensor(state), torch.as_tensor(goal))

    @torch.no_grad()
    def q(self, state: np.ndarray, action: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """The lower value, if there are twins."""
        states, goals = self.inputs(state, goal)
        return self.agent.critic(states, torch.as_tensor(action).float(), goals).reshape(-1, len(state)).amin(0).numpy()

    def unseen_goals(self, count: int) -> np.ndarray | None:
        """The other half of a goal split; for another task whose goals are points, goals just beyond their range."""
        if split := re.fullmatch(r"(.*Fetch\w+)(Left|Right|Near|Far)(-v0)", self.args.env_id):
            env = self.script.make_env(replace(self.args, env_id=split[1] + OPPOSITE[split[2]] + split[3]))
            return np.array([env.reset(seed=seed)[0]["desired_goal"] for seed in range(count)])
        seen = self.buffer.data["goal"][: self.size]
        low, high = seen.min(0), seen.max(0)
        stretched = seen + 0.4 * (seen - (low + high) / 2)
        beyond = stretched[((stretched < low) | (stretched > high)).any(1)]
        return self.rng.choice(beyond, count) if len(beyond) and seen.shape[1] <= 3 else None


def gradients(subject: Subject, effort: Effort) -> Iterator[Row]:
    agent = subject.agent
    sizes = sorted({subject.args.batch_size, *(effort.max_samples // 4**i for i in range(5))} - {0})
    for name, loss, network in ("actor", agent.actor_loss, agent.actor), ("critic", agent.critic_loss, agent.critic):

        def estimate(size: int, loss: Callable = loss, network: torch.nn.Module = network) -> Tensor:
            return estimators.gradient(loss(subject.batch(size)), network.parameters())

        reference = estimators.mean_gradient(estimate, 32 * max(sizes))
        for size in tqdm(sizes, f"{name}'s gradients", unit="size"):
            estimates = torch.stack([estimators.mean_gradient(estimate, size) for _ in range(effort.repeats)])
            yield "pairwise cosine", name, size, estimators.pairwise_cosine(estimates)
            yield "cosine to reference", name, size, estimators.cosine_to(reference, estimates)


def episodes_of(steps: Arrays) -> list[Arrays]:
    ends = np.flatnonzero(steps["steps_left"] == 0) + 1
    return [{name: x[start:end] for name, x in steps.items()} for start, end in zip([0, *ends], ends, strict=False)]


class Probes:
    """States of fresh exploring episodes, to which the simulator returns by replaying their seeds and actions."""

    def __init__(self, subject: Subject) -> None:
        self.subject, script, args = subject, subject.script, subject.args
        self.envs = script.make_envs(args, ENVS)
        limit = int(subject.buffer.data["steps_left"].max()) + 1 + estimators.horizon(args.gamma)
        self.long_envs = script.SyncVectorEnv([partial(script.make_env, args, max_episode_steps=limit)] * ENVS)

    def draw(self) -> None:
        rng, act = self.subject.rng, self.subject.agent.act
        self.seed = rng.integers(2**32)
        self.episodes = self.play(self.envs, partial(act, rng=rng))
        self.times = np.array([rng.integers(len(episode["state"])) for episode in self.episodes])

    def play(self, envs: object, policy: Callable) -> list[Arrays]:
        return episodes_of(self.subject.script.rollout(envs, policy, np.random.default_rng(self.seed), ENVS))

    def at(self, name: str, times: np.ndarray | None = None) -> np.ndarray:
        times = self.times if times is None else times
        return np.array([episode[name][t] for episode, t in zip(self.episodes, times, strict=True)])

    def future_goals(self) -> np.ndarray:
        return self.at("reached", self.times + self.subject.rng.integers(self.at("steps_left") + 1))

    def true_values(self, action: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """The discounted return of taking `action`, and then following the policy toward `goal`."""
        subject, agent, gamma = self.subject, self.subject.agent, self.subject.args.gamma
        bonuses: list[np.ndarray] = []

        def policy(state: np.ndarray, _: np.ndarray) -> np.ndarray:
            t = len(bonuses)
            if hasattr(agent, "alpha"):  # SAC's critic values the sampled policy, entropy included
                with torch.no_grad():
                    chosen, log_prob = agent.actor.sample(*subject.inputs(state, goal))
                    chosen, bonus = chosen.numpy(), (-agent.alpha() * log_prob).numpy()
            else:
                chosen, bonus = agent.act(state, goal), np.zeros(ENVS)
            bonuses.append(bonus * (t > self.times))
            replayed = self.at("action", np.minimum(t, self.times))
            return np.select([(t < self.times)[:, None], (t == self.times)[:, None]], [replayed, action], chosen)

        values = []
        for i, (episode, t) in enumerate(zip(self.play(self.long_envs, policy), self.times, strict=True)):
            # The script's own buffer says what each step pays under this goal, and where the episode ends.
            length = len(episode["state"])
            buffer = subject.script.HERBuffer(replace(subject.args, buffer_size=length), subject.buffer.reward_fn)
            buffer.best_reward[:] = subject.buffer.best_reward
            buffer.add(episode)
            batch = buffer.batch(np.arange(t, length), np.tile(goal[i], (length - t, 1)))
            batch = agent.normalize(batch._replace(goal_range=subject.goal_range))  # as the critic counts rewards
            rewards = batch.reward.numpy() + np.array(bonuses)[t:length, i]
            values.append(estimators.discounted_return(rewards, batch.terminal.numpy(), gamma))
        return np.array(values)


def td_errors(subject: Subject) -> Iterator[Row]:
    index, data = subject.rng.integers(subject.size, size=4096), subject.buffer.data
    future = (index + subject.rng.integers(data["steps_left"][index] + 1)) % subject.buffer.capacity
    unseen = subject.unseen_goals(256)
    goals = {"task": data["goal"][index], "relabelled": data["reached"][future]}
    for kind, goal in (goals if unseen is None else goals | {"unseen": np.tile(unseen, (16, 1))}).items():
        loss = subject.agent.critic_loss(subject.agent.normalize(subject.buffer.batch(index, goal)))
        yield "value error", "TD", kind, loss.sqrt().item()


def values(subject: Subject, effort: Effort) -> Iterator[Row]:
    yield from td_errors(subject)
    agent, probes, rounds = subject.agent, Probes(subject), -(-effort.probes // ENVS)
    unseen, errors, samples, scores = subject.unseen_goals(rounds * ENVS), dict[str, list](), list[tuple](), []
    for i in trange(rounds, desc="true returns", unit="round"):
        probes.draw()
        state, goals = probes.at("state"), {"task": probes.at("goal"), "relabelled": probes.future_goals()}
        for kind, goal in (goals if unseen is None else goals | {"unseen": unseen[i::rounds]}).items():
            action = agent.act(state, goal)
            learned, true = subject.q(state, action, goal), probes.true_values(action, goal)
            errors.setdefault(kind, []).extend(learned - true)
            if kind == "task":
                noisy = action + subject.rng.normal(0, NOISE, action.shape)
                samples += zip(probes.true_values(noisy.clip(-1, 1), goal), learned, true, strict=True)
                policy = torch.distributions.Normal(agent.actor(*subject.inputs(state, goal)), NOISE)
                log_probs = policy.log_prob(torch.as_tensor(noisy)).sum(-1)
                scores += [estimators.gradient(x, agent.actor.parameters()) for x in log_probs]
    for kind, error in errors.items():
        yield "value error", "true", kind, np.sqrt(np.nanmean(np.square(error)))
        yield "value bias", "learned - true", kind, np.nanmean(error)
    table = torch.tensor(samples)
    complete = table.isfinite().all(1)
    returns, learned_value, true_value = table[complete].T
    for name, baseline in {"none": 0.0, "learned": learned_value, "true": true_value}.items():
        variance = estimators.likelihood_ratio_variance(torch.stack(scores)[complete], returns, baseline)
        yield "gradient variance", "baseline", name, variance


@torch.no_grad()
def factors(subject: Subject) -> Iterator[Row]:
    agent = subject.agent
    critic: Any = agent.critic  # the first, if there are twins
    critic = next(critic.children()) if isinstance(critic, torch.nn.ModuleList) else critic
    if not (hasattr(critic, "f") and hasattr(critic, "phi")):
        return
    index = subject.rng.integers(subject.size, size=4096)
    raw_state, raw_goal = subject.buffer.data["state"][index], subject.buffer.data["goal"][index]
    state, goal = subject.inputs(raw_state, raw_goal)
    outputs: dict[torch.nn.Module, Tensor] = {}

    def split(action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def keep(module: torch.nn.Module, _: tuple, output: Tensor) -> None:
            outputs[module] = output

        with critic.f.register_forward_hook(keep), critic.phi.register_forward_hook(keep):
            return critic(state, action, goal), outputs[critic.f], outputs[critic.phi]

    q, f, phi = split(action := agent.actor(state, goal))
    if f.shape != phi.shape or not q.allclose((f * phi).sum(-1), atol=1e-3):  # not a dot product
        return
    distance = np.linalg.norm(
        raw_state[:, -raw_goal.shape[1] :] - raw_goal, axis=1
    )  # a state ends in its achieved goal
    table = pd.DataFrame({"distance": distance, "norm": phi.norm(dim=-1)})
    for x, norm in table.groupby(pd.qcut(distance, 10, duplicates="drop")).median().dropna().to_numpy():
        yield "norm of phi", "median", x, norm
    yield "summary", "rank correlation of phi's norm and the distance", "", table.corr("spearman").iloc[0, 1]
    yield "angle", "mean", "policy", estimators.angles(f, phi).mean().item()
    yield "angle", "mean", "random", estimators.angles(*split(2 * torch.rand_like(action) - 1)[1:]).mean().item()
    spectrum = estimators.latent_spectrum(f, phi)
    yield from (("latent spectrum", "share", rank, share) for rank, share in enumerate(spectrum.tolist(), 1))
    yield "summary", "latent dimensions in use", "", estimators.effective_rank(spectrum)
