"""Each estimator, on a problem whose answer is known in closed form; then the command."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import train

import ddpg_her_bvn
import sac_her_bvn
from bvn_lab import estimators, measurements
from bvn_lab.__main__ import main
from bvn_lab.runs import Code, open_run

QUICK = ["--repeats", "2", "--max-samples", "16", "--probes", "8", "--env-id", "point_envs:Point-v0"]


@pytest.mark.parametrize("samples", [1, 16, 100])
def test_cosines_of_a_mean_with_gaussian_noise(samples):
    """For the loss |θ - x|²/2 with x ~ N(0, 16) and θ = 1, signal is a share n / (n + 16) of an estimate's square."""
    torch.manual_seed(0)
    theta = torch.ones(2000, requires_grad=True)

    def estimate(size):
        return estimators.gradient((theta - 4 * torch.randn(size, 2000)).square().sum(1).mean() / 2, [theta])

    estimates = torch.stack([estimators.mean_gradient(estimate, samples, chunk=30) for _ in range(20)])
    assert estimates.mean().item() == pytest.approx(1, abs=0.05)
    assert estimators.pairwise_cosine(estimates) == pytest.approx(samples / (samples + 16), abs=0.01)
    assert estimators.cosine_to(theta.detach(), estimates) == pytest.approx((samples / (samples + 16)) ** 0.5, abs=0.01)


def test_discounted_return():
    rewards, never = -np.ones(400), np.zeros(400, bool)
    assert estimators.discounted_return(rewards, never, 0.98) == pytest.approx(-50)
    assert estimators.discounted_return(rewards, np.arange(400) >= 2, 0.5) == -1.75
    assert math.isnan(estimators.discounted_return(rewards[:50], never[:50], 0.98))


@pytest.mark.parametrize("baseline", [0, 2, 3])
def test_likelihood_ratio_variance(baseline):
    """For a ~ N(0, 1) and R = 3 + 2a, the variance of a(R - b) is (3 - b)² + 8."""
    action = torch.randn(400_000, generator=torch.Generator().manual_seed(0))
    variance = estimators.likelihood_ratio_variance(action[:, None], 3 + 2 * action, baseline)
    assert variance == pytest.approx((3 - baseline) ** 2 + 8, rel=0.02)


def test_factors_of_a_known_table():
    torch.manual_seed(0)
    f, basis = torch.eye(20, 5).double() * torch.tensor([1, 1, 1, 0, 0]), torch.randn(5, 5).double()
    spectrum = estimators.latent_spectrum(f @ basis, f @ basis.inverse().T)
    assert spectrum.tolist() == pytest.approx([1 / 3] * 3 + [0, 0], abs=1e-9)
    assert estimators.effective_rank(spectrum) == pytest.approx(3)
    assert estimators.angles(torch.tensor([[1.0, 0]]), torch.tensor([[-1.0, 1]])).item() == pytest.approx(135)


def subject_of(script, folder, env_id, **settings):
    train(script, folder, env_id=env_id, gamma=0.7, **settings)
    return measurements.Subject(open_run(folder / "checkpoint.pt", Code(env_id=env_id)))


@pytest.mark.parametrize("name", ["Dense", "DenseEndsBothWays"])
def test_true_values_of_a_policy_that_stands_still(tmp_path, name):
    """One step to a new place, and then its distance from the goal for ever, unless that step ends the episode."""
    subject = subject_of(ddpg_her_bvn, tmp_path, f"point_envs:{name}-v0")
    subject.agent.act = lambda state, goal, rng=None: rng.uniform(-1, 1, goal.shape) if rng else np.zeros_like(goal)
    probes = measurements.Probes(subject)
    probes.draw()
    place, goal = probes.at("state")[:, :2] + 0.3, np.full((8, 2), 5.0)
    distance, crash = np.linalg.norm(place - goal, axis=1), (abs(place).max(1) > 1) & (name != "Dense")
    expected = np.where(crash, -distance - 5, -distance / (1 - 0.7))
    values = probes.true_values(np.ones((8, 2)), goal) * -subject.buffer.worst_reward
    assert np.isfinite(values).sum() >= 6
    np.testing.assert_allclose(values[np.isfinite(values)], expected[np.isfinite(values)], rtol=0.002)


def test_sacs_true_value_counts_entropy_from_the_second_step(tmp_path):
    subject = subject_of(sac_her_bvn, tmp_path, "point_envs:Point-v0", alpha=0.5, autotune=False)
    subject.agent.actor.sample = lambda state, *_: (torch.zeros(len(state), 2), torch.full((len(state),), -4.0))
    probes = measurements.Probes(subject)
    probes.draw()
    values = probes.true_values(np.zeros((8, 2)), np.full((8, 2), 99.0))
    assert values == pytest.approx([(-1 + 0.7 * 2) / (1 - 0.7)] * 8, abs=0.01)


def test_a_constant_critics_errors(tmp_path):
    """With Q = -2 and a reward of -1 for ever, the TD error is 0.4 and the true value is -10/3."""
    subject = subject_of(ddpg_her_bvn, tmp_path, "point_envs:Point-v0")
    subject.buffer.reward_fn = lambda achieved, _: np.full(len(achieved), -1.0)
    subject.buffer.data["extra_reward"][:] = 0
    subject.script = type("Script", (), vars(ddpg_her_bvn) | {"rollout": unrewarded})
    for critic in subject.agent.critic, subject.agent.target_critic:
        critic.forward = lambda state, *_: torch.full((len(state),), -2.0)
    found = {row[:3]: row[3] for row in measurements.values(subject, measurements.Effort(probes=8))}
    for kind in "task", "relabelled", "unseen":
        assert found["value error", "TD", kind] == pytest.approx(0.4)
        assert found["value bias", "learned - true", kind] == pytest.approx(4 / 3, abs=0.01)
    none, learned, true = (found["gradient variance", "baseline", name] for name in ("none", "learned", "true"))
    assert (learned / none, true) == pytest.approx((0.4**2, 0), abs=0.01)


def unrewarded(*args):
    steps = ddpg_her_bvn.rollout(*args)
    return steps | {"reward": np.full_like(steps["reward"], -1)}


def test_unseen_goals_are_the_other_half_of_a_split(tmp_path):
    subject = subject_of(ddpg_her_bvn, tmp_path, "bvn_tasks:FetchReachLeft-v0", total_timesteps=1, eval_episodes=1)
    assert subject.unseen_goals(20)[:, 1].max() < subject.buffer.data["goal"][: subject.size, 1].min()


def test_the_command_leaves_the_run_as_it_was(script, tmp_path):
    folder = train(script, tmp_path / "run", gamma=0.5)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    main(["diagnose", "run", *QUICK])
    assert {path: path.read_bytes() for path in before} == before
    assert {path.name for path in set(folder.iterdir()) - set(before)} == {"diagnose.csv", "diagnose.png"}
    table = pd.read_csv(folder / "diagnose.csv")
    assert np.isfinite(table.value).all()
    assert ("angle" in set(table.measure)) == ("bvn" in script.__name__)


def test_a_replayed_stage_is_the_run_stopped_there(tmp_path):
    train(ddpg_her_bvn, tmp_path / "long", gamma=0.5)
    train(ddpg_her_bvn, tmp_path / "short", gamma=0.5, total_timesteps=60)
    main(["diagnose", "long", "short", "--at", "0", "0.5", "1", *QUICK])
    long, short = (pd.read_csv(f"{name}/diagnose.csv") for name in ("long", "short"))
    assert long.step.unique().tolist() == [20, 60, 120]
    assert long[long.step == 60].value.tolist() == short[short.step == 60].value.tolist()
    assert (tmp_path / "diagnose.png").exists()
