"""What ddpg_her_bvn_plus.py changes, against hand-worked numbers and SciPy's rotations."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, exact_match, new_agent, numbered_episode, random_batch, train
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from test_agent import Constant, Linear, one_step

import ddpg_her_bvn_plus as plus


@pytest.mark.parametrize("goal_dim", [1, 3, 4, 7, 15])
def test_the_gap_between_points_is_their_difference(goal_dim):
    torch.manual_seed(0)
    state, goal = torch.randn(9, 2 + goal_dim), torch.randn(9, goal_dim)
    torch.testing.assert_close(plus.gap(state, goal), goal - state[:, 2:])


@pytest.mark.parametrize("position_dim", [0, 3])
@pytest.mark.parametrize("shape", [(), (3,), (20,)])
def test_the_gap_between_poses_ends_in_the_rotation_that_is_left(position_dim, shape):
    now, wanted = (Rotation.random(rng=seed, shape=shape) for seed in (1, 2))

    def pose(position, rotation):
        parts = np.full((*shape, position_dim), position), rotation.as_quat(scalar_first=True)
        return torch.tensor(np.concatenate(parts, -1))

    torch.testing.assert_close(plus.gap(pose(2, now), pose(5, wanted)), pose(3, wanted * now.inv()))


def test_the_next_state_sees_the_goal_from_where_it_is():
    agent, batch = new_agent(plus), random_batch(plus)
    agent.goal_normalizer.observe(np.array([[-10.0] * 3, [10.0] * 3]))  # mean 0 and variance 100, with a floor of 1
    seen = agent.normalize(batch)
    torch.testing.assert_close(seen.goal, 1.5 * (batch.goal - batch.state[:, 2:]) / 101**0.5)
    torch.testing.assert_close(seen.next_goal, 1.5 * (batch.goal - batch.next_state[:, 2:]) / 101**0.5)


def test_a_goal_that_was_already_met_is_replayed_a_tenth_as_often():
    buffer = plus.HERBuffer(plus.Args(buffer_size=10, her_ratio=1, jitter_prob=0), exact_match)
    still = numbered_episode(1, 5)
    buffer.add(numbered_episode(0, 5))
    buffer.add(still | {name: np.ones((5, 2)) for name in ("state", "next_state", "reached")})
    assert buffer.sample(20_000, np.random.default_rng(0)).state[:, 0].mean() == pytest.approx(1 / 11, abs=0.01)


def test_jitter_leads_a_squared_share_of_the_way_to_a_desired_goal():
    buffer = plus.HERBuffer(plus.Args(buffer_size=10, her_ratio=1, jitter_prob=0.3), exact_match)
    buffer.add(numbered_episode(7, 1))  # it reaches (7, 1), and desires (7, -1)
    batch = buffer.sample(40_000, np.random.default_rng(0))
    share = (1 - batch.goal[:, 1].numpy()) / 2
    assert (batch.goal[:, 0] == 7).all() and np.mean(share > 0) == pytest.approx(0.3, abs=0.01)
    assert np.quantile(share[share > 0], [0, 0.5, 0.9, 1]) == pytest.approx([0, 0.25, 0.81, 1], abs=0.02)
    assert (batch.reward.numpy() == -1.0 * (share > 0)).all()


@pytest.mark.parametrize("goal_dim", [1, 3, 4, 7, 15])
def test_goals_between_points_lie_on_their_line(goal_dim):
    start, end = np.random.default_rng(0).normal(size=(2, 3, goal_dim))
    expected = [start[0], (3 * start[1] + end[1]) / 4, end[2]]
    np.testing.assert_allclose(plus.between(start, end, np.array([[0], [0.25], [1]])), expected)


def test_the_goal_between_two_poses_is_turned_half_as_far():
    def pose(position, degrees):
        return np.array([[*[position] * 3, *Rotation.from_euler("z", degrees, True).as_quat(scalar_first=True)]])

    np.testing.assert_allclose(plus.between(pose(2, 10), pose(4, 150), np.array([[0.5]])), pose(3, 80))


def carried(heights, rotation=(1, 0, 0, 0)):
    """Ten like episodes in which an object passes through these heights, and is wanted at 0."""
    poses = np.array([[0, 0, height, *rotation] for height in heights], np.float32)
    goal = np.tile([0.0, 0, 0, *rotation], (len(heights) - 1, 1))
    episode = numbered_episode(0, len(goal)) | {"goal": goal, "next_goal": goal}
    episode |= {"state": poses[:-1], "next_state": poses[1:], "reached": poses[1:].astype(float)}
    return {name: np.concatenate([x] * 10) for name, x in episode.items()}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (carried([1, 1.9, -2.1, 0, 50, 50]), [False, False, True, False, True]),
        (carried([30, 50, 0, 70, 70]), [False, False, False, True]),
        (carried([0, 1, 50, 50]), [False] * 3),  # only the rotation is asked for
        (carried([1, 50, 50], rotation=(2, 0, 0, 0)), [False] * 2),  # no pose
    ],
)
def test_an_object_is_lost_twice_as_far_from_its_place_as_episodes_start(steps, expected):
    assert plus.lost(steps, np.arange(len(steps["state"]))).tolist() == expected * 10


@pytest.mark.parametrize(("task", "has_place"), [("Egg", True), ("EggRotate", False), ("BlockRotateZ", False)])
def test_the_hand_loses_what_falls_if_the_task_gives_it_a_place(task, has_place):
    envs = plus.make_envs(plus.Args(f"HandManipulate{task}-v1"), 1)
    steps = plus.rollout(envs, lambda state, goal: -np.ones((1, 20)), np.random.default_rng(0), 3)  # tips the palm
    lost, height = plus.lost(steps, np.arange(300)), steps["state"][:, -5]
    assert (height < 0.04).any() and (lost[height < 0.04] == has_place).all()
    assert not lost[::100].any()


def test_a_fall_is_seldom_replayed_and_no_goal_past_its_first_step():
    buffer = plus.HERBuffer(plus.Args(buffer_size=40, her_ratio=1, jitter_prob=0), exact_match)
    buffer.add(carried([1, 0.5, -3, -40, -50]))
    batch = buffer.sample(40_000, np.random.default_rng(0))
    height, wanted = batch.state[:, 2].numpy(), batch.goal[:, 2].numpy()
    assert np.mean(height < 0) == pytest.approx(0.06 / 2.06, abs=0.004)
    assert wanted[height > 0].min() == -3
    # Half of the first step's futures are lost. It gets goals between where it led and the desired one instead.
    assert np.mean((wanted[height == 1] > 0) & (wanted[height == 1] < 0.5)) == pytest.approx(0.5, abs=0.02)


def test_a_fall_does_not_widen_the_inputs_scales():
    agent = plus.Agent(7, 2, 7, plus.resolve(plus.Args()))
    agent.observe(carried([1, 0.5, 0, -3, -40, -50]))
    assert agent.state_normalizer.var[2].item() == pytest.approx(np.var([1, 0.5, 0]))
    assert agent.goal_normalizer.var[2].item() == pytest.approx(np.var([-1, -0.5, 0, -0.5, -0.5, -3]))


def explored(env_id, episodes, **settings):
    """A round's steps by episode and time, and the goals that a robot that stands still was sent to."""
    args = plus.resolve(plus.Args(f"point_envs:{env_id}-v0", **{"learning_starts": 0} | settings))
    asked = []
    agent = SimpleNamespace(args=args, act=lambda state, goal, rng: asked.append(goal) or np.zeros_like(goal))
    steps = plus.explore(plus.make_envs(args, episodes), agent, 0)
    return {name: x.reshape(episodes, len(asked), -1) for name, x in steps.items()}, np.stack(asked, 1)


@pytest.mark.parametrize("length", [20, 200])
def test_the_robot_is_sent_on_three_detours_an_episode_partway_to_desired_goals(length):
    steps, asked = explored("Endless", 100, max_episode_steps=length, random_action_prob=0)
    changes = np.diff(asked, axis=1, prepend=steps["goal"][:, :1]).any(-1)
    assert changes.sum(1).mean() == pytest.approx(3, abs=0.5)
    desired = steps["goal"][:, 0]
    assert (steps["goal"] == desired[:, None]).all()  # what is stored is still the environment's own
    for position, detour in zip(steps["reached"][changes], asked[changes], strict=True):
        shares = (detour - position) / (desired - position)
        assert (np.isclose(*shares.T, rtol=1e-2) & (shares[:, 0] > 0.19) & (shares[:, 0] < 1.01)).any()


@pytest.mark.parametrize(("settings", "share"), [({"random_action_prob": 0.4}, 0.4), ({"learning_starts": 1}, 1)])
def test_random_actions_are_held_and_keep_their_share(settings, share):
    action = explored("Endless", 100, max_episode_steps=100, **settings)[0]["action"][..., 0]
    assert np.mean(action != 0) == pytest.approx(share, abs=0.03 * (share < 1))
    assert np.mean((action[:, 1:] == action[:, :-1])[action[:, :-1] != 0]) == pytest.approx(0.7, abs=0.03)


@given(rewards=st.lists(st.floats(-3, 3), min_size=1, max_size=9), low=st.floats(-5, -0.5), high=st.floats(0, 2))
def test_the_worst_return_is_zero_and_every_episodes_changes_alike(rewards, low, high):
    size, discounts = len(rewards), 0.9 ** np.arange(len(rewards))
    episode = random_batch(plus, size)._replace(
        reward=torch.tensor(rewards), terminal=torch.arange(size) == size - 1, goal_range=torch.tensor([low, high])
    )
    normalised = new_agent(plus, gamma=0.9).normalize(episode).reward.numpy() @ discounts
    assert normalised == pytest.approx((rewards @ discounts - 10 * low) / (high - low), abs=1e-4)


def test_the_target_is_at_a_noisy_action_and_the_next_goal():
    agent, step = new_agent(plus), one_step(plus, reward=1.0, reward_range=(0.0, 1.0), size=100_000)
    agent.critic, agent.target_actor = Linear(1 + 0.95 * 10), Constant(0.0, 0.0)
    agent.target_critic.forward = lambda state, action, goal: goal[:, 0] + action.sum(-1)
    loss = agent.critic_loss(step._replace(next_goal=torch.full_like(step.goal, 10)))
    assert loss.item() == pytest.approx(0.95**2 * 2 * 0.2**2, rel=0.03)


def actor_slope(q, before_tanh):
    agent = new_agent(plus)
    agent.critic, last = Linear(q), agent.actor.net[-1]
    torch.nn.init.zeros_(last.weight)
    torch.nn.init.constant_(last.bias, before_tanh)
    return torch.autograd.grad(agent.actor_loss(one_step(plus)), last.bias)[0].tolist()


@pytest.mark.parametrize(("q", "slope"), [(0, 20 / 3), (4, 20 / 5), (-4, 20 / 5), (20, 20 / 409**0.5)])
def test_the_actor_is_pulled_harder_where_q_is_low(q, slope):
    assert actor_slope(q, before_tanh=0) == pytest.approx([-slope] * 2)


def test_a_saturated_actor_is_pulled_back():
    assert actor_slope(0, before_tanh=30) == pytest.approx([1e-3 * 30] * 2)


def test_the_slow_average_of_the_actor_acts():
    agent = new_agent(plus, tau=0.8, target_every=1)
    first = next(agent.actor.parameters()).clone()
    agent.update(random_batch(plus), agent.make_optimizer(), 1)
    expected = 0.9 * first + 0.1 * next(agent.actor.parameters())
    torch.testing.assert_close(next(agent.target_actor.parameters()), expected)
    agent.target_actor = Constant(0.5, 0.25)
    assert agent.act(np.zeros((1, 5)), np.zeros((1, 3))).tolist() == [[0.5, 0.25]]


@pytest.mark.parametrize(("count", "share"), [(1, 1), (99, 1), (100, 1 / 3), (199, 1 / 3), (200, 1 / 5), (350, 1 / 7)])
def test_the_learning_rate_falls_to_a_third_and_then_a_fifth(count, share):
    agent = new_agent(plus, decay_every=100, learning_rate=0.01)
    agent.update(random_batch(plus), agent.make_optimizer(), count)
    # A bias starts at 0, and Adam's first step is as long as its learning rate.
    assert agent.critic.f[0].bias.abs().max().item() == pytest.approx(0.01 * share, rel=1e-3)


def test_a_resumed_run_goes_on_lowering_its_learning_rate(tmp_path):
    short = train(plus, tmp_path / "short", decay_every=5, total_timesteps=80)
    plus.main(plus.Args(resume=str(short), total_timesteps=120))
    assert_same_weights(short, train(plus, tmp_path / "long", decay_every=5))
    assert plus.load(short / "checkpoint.pt")["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1e-3 / 9)


def test_a_checkpoint_without_decay_every_resumes_with_the_default(tmp_path):
    path = train(plus, tmp_path / "old", total_timesteps=80) / "checkpoint.pt"
    checkpoint = plus.load(path)
    del checkpoint["args"]["decay_every"], checkpoint["optimizer"]["param_groups"][0]["initial_lr"]
    torch.save(checkpoint, path)
    plus.main(plus.Args(resume=str(path.parent), total_timesteps=120))
    assert plus.load(path)["args"]["decay_every"] == 40_000
    assert_same_weights(path.parent, train(plus, tmp_path / "new"))
