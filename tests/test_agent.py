"""Networks, losses and updates, against hand-worked numbers."""

import copy
import inspect

import numpy as np
import pytest
import torch
from helpers import new_agent, random_batch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn

import ddpg_her_bvn
import ddpg_her_mlp
import sac_her_bvn
import td3_her_bvn


class Linear(nn.Module):
    """Q = offset + the sum of the action."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, state, action, goal):
        return self.offset + action.sum(-1)


class Constant(nn.Module):
    def __init__(self, *action):
        super().__init__()
        self.action = torch.tensor(action)

    def forward(self, state, goal):
        return self.action.expand(len(state), -1)


def one_step(script, reward=-1.0, terminal=False, reward_range=(-1.0, 0.0), size=1):
    return random_batch(script, size)._replace(
        action=torch.zeros(size, 2),
        reward=torch.full((size,), reward),
        terminal=torch.full((size,), terminal),
        reward_range=torch.tensor(reward_range),
    )


def test_sizes_are_the_papers():
    """3 x 176 twice, against 3 x 256, on Push's inputs; the counts are worked by hand."""
    for script, count in (ddpg_her_bvn, 141_712), (ddpg_her_mlp, 141_057):
        critic = script.Critic(28, 4, 3, script.resolve(script.Args()))
        assert sum(p.numel() for p in critic.parameters()) == count


def test_critic_gives_one_value_for_each_step(script):
    batch = random_batch(script, 7)
    assert script.Critic(5, 2, 3, script.resolve(script.Args()))(*batch[:3]).shape == (7,)


@pytest.mark.parametrize("latent_dim", [1, 3, 16])
def test_values_over_actions_and_goals_have_the_latent_rank(latent_dim):
    critic = new_agent(ddpg_her_bvn, latent_dim=latent_dim).critic.double()
    state, actions, goals = (torch.randn(shape, dtype=torch.float64) for shape in [5, (40, 1, 2), (1, 40, 3)])
    table = critic(state.expand(40, 40, 5), actions.expand(40, 40, 2), goals.expand(40, 40, 3))
    assert torch.linalg.matrix_rank(table) == latent_dim
    f, phi = critic.f(torch.cat([state, actions[4, 0]])), critic.phi(torch.cat([state, goals[0, 9]]))
    assert table[4, 9].item() == pytest.approx((f @ phi).item())


@given(sizes=st.lists(st.integers(1, 20), min_size=1, max_size=5), scale=st.sampled_from([1e-4, 1, 1e5]))
def test_normalizer_agrees_with_numpy_at_any_scale(script, sizes, scale):
    rng, normalizer = np.random.default_rng(0), script.Normalizer(3)
    chunks = [scale * rng.normal(100, 1, (size, 3)) for size in [10, *sizes]]
    for chunk in chunks:
        normalizer.observe(chunk)
    x = np.concatenate(chunks)
    floor = 0.01 * np.median(x.var(0)) * script.__name__.endswith("plus")
    np.testing.assert_allclose(normalizer(torch.tensor(x)), (x - x.mean(0)) / np.sqrt(x.var(0) + floor), atol=1e-3)
    assert normalizer(torch.tensor(x * 1e3)).unique().tolist() == [5]


def test_near_goals_are_told_apart_when_the_desired_one_is_always_far(script):
    agent, state = new_agent(script), np.random.default_rng(0).normal(0, 0.01, (100, 5))
    agent.observe({"state": state, "reached": state[:, 2:], "goal": np.ones((100, 3))})
    _, goals = agent.inputs(torch.zeros(3, 5), torch.tensor([[0.0] * 3, [0.1] * 3, [1.0] * 3]))
    assert (goals.diff(dim=0) > 0.1).all()


@pytest.mark.parametrize(
    ("next_q", "step", "target"),
    [
        (-10, {}, -1 + 0.98 * -9.25),
        (-10, {"terminal": True}, -1),
        (-80, {}, -50),
        (5, {}, 0),
        (5, {"reward": 1.0, "reward_range": (0.0, 1.0)}, 1 + 0.98 * 5.75),
        (-80, {"reward": -3.0, "reward_range": (-4.0, 0.0)}, -3 + 0.98 * -79.25),
    ],
)
def test_ddpg_target(next_q, step, target):
    agent = new_agent(ddpg_her_bvn)
    agent.critic, agent.target_critic, agent.target_actor = Linear(2), Linear(next_q), Constant(0.5, 0.25)
    assert agent.critic_loss(one_step(ddpg_her_bvn, **step)).item() == pytest.approx((2 - target) ** 2, rel=1e-5)


@given(rewards=st.lists(st.floats(-3, 3), min_size=1, max_size=9), low=st.floats(-5, -0.5), high=st.floats(0, 2))
def test_normalised_rewards_change_the_return_of_every_episode_alike(rewards, low, high):
    size, discounts = len(rewards), 0.9 ** np.arange(len(rewards))
    episode = random_batch(ddpg_her_bvn, size)._replace(
        reward=torch.tensor(rewards), terminal=torch.arange(size) == size - 1, goal_range=torch.tensor([low, high])
    )
    normalised = new_agent(ddpg_her_bvn, gamma=0.9).normalize(episode).reward.numpy() @ discounts
    assert normalised == pytest.approx((rewards @ discounts - 10 * high) / (high - low), abs=1e-4)


def test_ddpg_actor_loss():
    agent = new_agent(ddpg_her_bvn, action_l2=2.0)
    agent.critic, agent.actor = Linear(-3), Constant(0.5, -1.0)
    assert agent.actor_loss(one_step(ddpg_her_bvn)).item() == pytest.approx(3.5 + 2 * (0.25 + 1) / 2)


def test_each_network_learns_from_its_own_loss_alone(script):
    agent, batch = new_agent(script), random_batch(script)
    torch.manual_seed(1)
    expected = torch.autograd.grad(agent.critic_loss(batch), list(agent.critic.parameters()))
    expected += torch.autograd.grad(agent.actor_loss(batch), list(agent.actor.parameters()))
    learners = [*agent.critic.parameters(), *agent.actor.parameters()]
    before = copy.deepcopy(learners)
    torch.manual_seed(1)
    agent.update(batch, torch.optim.SGD(learners, 1), 2)
    torch.testing.assert_close(tuple(old - new for old, new in zip(before, learners, strict=True)), expected)


def changes(agent, network, count):
    """The updates, from the first to the `count`-th, that change a network."""
    optimizer, batch, changed = agent.make_optimizer(), random_batch(inspect.getmodule(agent)), []
    for update in range(1, count + 1):
        before = nn.utils.parameters_to_vector(network.parameters())
        agent.update(batch, optimizer, update)
        if not before.equal(nn.utils.parameters_to_vector(network.parameters())):
            changed.append(update)
    return changed


def test_targets_move_by_tau_once_in_target_every(script):
    agent = new_agent(script, target_every=4, tau=0.25)
    first = next(agent.target_critic.parameters()).clone()
    assert changes(agent, agent.target_critic, 4) == [4]
    expected = 0.75 * first + 0.25 * next(agent.critic.parameters())
    torch.testing.assert_close(next(agent.target_critic.parameters()), expected)


def test_td3_delays_the_actor_and_the_targets():
    for network, target_every, expected in [
        ("critic", 1, list(range(1, 13))),
        ("actor", 1, [3, 6, 9, 12]),
        ("target_actor", 1, [3, 6, 9, 12]),
        ("target_critic", 5, [6, 12]),
    ]:
        agent = new_agent(td3_her_bvn, policy_frequency=3, target_every=target_every)
        assert changes(agent, getattr(agent, network), 12) == expected


def test_td3_target_is_the_lower_twin_at_a_clipped_noisy_action():
    agent = new_agent(td3_her_bvn, policy_noise=1e6, noise_clip=0.5)  # so the noise is ±0.5
    agent.critic, agent.target_actor = td3_her_bvn.Twins([Linear(0), Linear(0)]), Constant(0.0, 0.8)
    agent.target_critic = td3_her_bvn.Twins([Linear(-5), Linear(-10)])
    targets = [-1 + 0.98 * (-10 + a + b) for a in (-0.5, 0.5) for b in (0.3, 1.0)]
    losses = {round(agent.critic_loss(one_step(td3_her_bvn)).item(), 2) for _ in range(60)}
    assert losses == {round(target**2, 2) for target in targets}


@pytest.mark.parametrize("script", [td3_her_bvn, sac_her_bvn])
def test_twins_start_apart(script):
    first, second = new_agent(script).critic(*random_batch(script)[:3])
    assert not first.allclose(second)


def gaussian_actor(mean, log_std):
    actor = sac_her_bvn.Actor(5, 2, 3)
    nn.init.zeros_(actor.net[-1].weight)
    actor.net[-1].bias.data = torch.tensor([mean, -mean, log_std, log_std])
    return actor


@given(mean=st.floats(-40, 40), log_std=st.floats(-5, 2))
def test_sac_log_probability_is_torchs_even_at_saturation(mean, log_std):
    noise = torch.linspace(-3, 3, 20).reshape(10, 2)
    action, log_prob = gaussian_actor(mean, log_std).sample(torch.ones(10, 5), torch.ones(10, 3), noise)
    normal = distributions.Normal(torch.tensor([mean, -mean]).double(), np.exp(log_std))
    tanh = distributions.TanhTransform(cache_size=1)
    expected = tanh(normal.mean + normal.stddev * noise)
    expected_log_prob = distributions.TransformedDistribution(normal, tanh).log_prob(expected).sum(-1)
    torch.testing.assert_close((action, log_prob), (expected.float(), expected_log_prob.float()), atol=1e-3, rtol=1e-4)


def test_sac_target_counts_entropy_and_is_not_clipped():
    agent = new_agent(sac_her_bvn, alpha=0.5, autotune=False, action_l2=0)
    agent.critic, agent.target_critic = (sac_her_bvn.Twins(map(Linear, q)) for q in [(0, 0), (10, 20)])
    agent.actor.sample = lambda *_: (torch.tensor([[0.5, 0.25]]), torch.tensor([-4.0]))
    assert agent.critic_loss(one_step(sac_her_bvn)).item() == pytest.approx((-1 + 0.98 * (10.75 + 2)) ** 2)
    agent.critic = agent.target_critic
    assert agent.actor_loss(one_step(sac_her_bvn)).item() == pytest.approx(-2 - 10.75)


@pytest.mark.parametrize(("log_std", "autotune", "direction"), [(-5.0, True, 1), (-0.5, True, -1), (-5.0, False, 0)])
def test_sac_temperature_steers_the_entropy_to_its_target(log_std, autotune, direction):
    agent = new_agent(sac_her_bvn, autotune=autotune)
    agent.actor, before = gaussian_actor(0.0, log_std), float(agent.alpha())
    logged = agent.update(random_batch(sac_her_bvn), torch.optim.Adam(agent.parameters()), 1)
    assert np.sign(float(agent.alpha()) - before) == direction
    assert logged["alpha"].item() == pytest.approx(float(agent.alpha()))


def test_sac_is_evaluated_with_its_mean_action():
    agent = new_agent(sac_her_bvn)
    agent.actor, inputs = gaussian_actor(0.5, 0.0), (np.zeros((500, 5)), np.zeros((500, 3)))
    np.testing.assert_allclose(agent.act(*inputs), [np.tanh([0.5, -0.5])] * 500, rtol=1e-6)
    assert np.arctanh(agent.act(*inputs, np.random.default_rng(0))).std(0) == pytest.approx([1, 1], abs=0.1)


def test_exploration_noise_has_the_stated_size():
    agent, inputs = new_agent(ddpg_her_bvn, exploration_noise=0.2), (np.zeros((4000, 5)), np.zeros((4000, 3)))
    assert (agent.act(*inputs, np.random.default_rng(0)) - agent.act(*inputs)).std() == pytest.approx(0.2, abs=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_update_agrees_with_the_cpu_and_never_waits_for_the_host():
    agent, batch, losses = new_agent(ddpg_her_bvn), random_batch(ddpg_her_bvn), []
    for learner in agent, copy.deepcopy(agent).cuda():
        optimizer, inputs = torch.optim.Adam(learner.parameters(), fused=True), learner.normalize(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses.append(learner.update(inputs, optimizer, 10))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*losses, check_device=False, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("rows", [10, 256, 4096])
def test_fp32_products_keep_all_their_bits(script, rows):
    script.set_up_torch(script.Args(precision="fp32"))
    x, layer = torch.randn(rows, 256), torch.nn.Linear(256, 256)
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    assert (layer(x) - exact).abs().max() < 2e-5  # bf16 is off by 5e-3, and tf32 by 6e-4
