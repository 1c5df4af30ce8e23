"""Relabelling, against slow and obvious versions and against the environments themselves."""

import numpy as np
import pytest
from helpers import exact_match, numbered_episode, random_steps
from hypothesis import given
from hypothesis import strategies as st


def without_jitter(script, **settings):
    return script.Args(**settings | ({"jitter_prob": 0} if hasattr(script.Args, "jitter_prob") else {}))


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=10), capacity=st.integers(6, 20))
def test_samples_are_exactly_the_pairs_that_her_allows(script, lengths, capacity):
    buffer = script.HERBuffer(without_jitter(script, buffer_size=capacity), exact_match)
    for number, length in enumerate(lengths):
        buffer.add(numbered_episode(number, length))
    kept = [(number, t) for number, length in enumerate(lengths) for t in range(length)][-capacity:]
    allowed = {
        (number, t, number, later, 0 if later == t + 1 else -1)
        for number, t in kept
        for later in [-1, *range(t + 1, lengths[number] + 1)]
    }
    batch = buffer.sample(4000, np.random.default_rng(0))
    assert set(map(tuple, np.column_stack([batch.state, batch.goal, batch.reward]).tolist())) == allowed
    assert (batch.next_state - batch.state).unique(dim=0).tolist() == [[0, 1]]
    assert not batch.terminal.any()  # every episode here ran out of time


@pytest.mark.parametrize("ratio", [0, 0.8, 1])
def test_share_of_relabelled_goals_and_uniform_future(script, ratio):
    buffer = script.HERBuffer(without_jitter(script, buffer_size=10, her_ratio=ratio), exact_match)
    buffer.add(numbered_episode(0, 4))
    batch = buffer.sample(40_000, np.random.default_rng(0))
    times = batch.goal[batch.state[:, 1] == 0, 1].numpy()
    assert [np.mean(times == t) for t in (-1, 1, 2, 3, 4)] == pytest.approx([1 - ratio, *[ratio / 4] * 4], abs=0.02)


@pytest.mark.parametrize(
    "name",
    [
        "Point",
        "Plus",
        "Dense",
        "Huge",
        "Unbatched",
        "Asymmetric",
        "MovingGoal",
        "Crashes",
        "EndsOnSuccess",
        "PlusEndsOnSuccess",
    ],
)
def test_relabelled_steps_are_what_the_environment_does_under_that_goal(script, name):
    check_against_environment(script, name, exact_ends=True)


def test_dense_reward_with_two_kinds_of_end(script):
    check_against_environment(script, "DenseEndsBothWays", exact_ends=False)


def check_against_environment(script, name, exact_ends):
    args = script.resolve(script.Args(env_id=f"point_envs:{name}-v0", buffer_size=5000, gamma=0.98))
    env, steps = random_steps(script, args, 200)
    buffer = script.HERBuffer(args, script.probe_reward(env, steps))
    buffer.add(steps)
    batch, point = buffer.sample(400, np.random.default_rng(0)), env.unwrapped
    env.reset()
    outcomes = []
    for state, action, goal in zip(batch.state.numpy(), batch.action.numpy(), batch.goal.numpy(), strict=True):
        point.position, point.goal = state[:2].astype(float) / point.scale, goal
        outcomes.append(point.step(action)[1:3])
    rewards, ends = np.array(outcomes).T
    assert len(set(rewards)) > 1
    if name == "Asymmetric":  # its reward jumps where the two goals are equal, which a float32 state cannot replay
        apart = abs(batch.next_state[:, 0] - batch.goal[:, 0]).numpy() > 1e-5
        rewards = np.where(apart, rewards, 0)
    np.testing.assert_allclose(batch.reward, rewards, atol=1e-5)
    assert np.mean(batch.terminal.numpy() != ends) <= (0 if exact_ends else 0.02)
    rates = np.where(batch.terminal, 0.02 * rewards, rewards)
    assert batch.reward_range.tolist() == pytest.approx([min(0, *rates), max(0, *rates)], abs=1e-5)


@pytest.mark.parametrize("name", ["Point", "Plus", "Crashes", "EndsOnSuccess", "PlusEndsOnSuccess", "Dense"])
def test_normalised_returns_span_what_the_robots_do(script, name):
    args = script.resolve(script.Args(env_id=f"point_envs:{name}-v0", buffer_size=5000, her_ratio=0))
    env, steps = random_steps(script, args, 100)
    buffer = script.HERBuffer(args, script.probe_reward(env, steps))
    buffer.add(steps)
    batch = script.make_agent(args, env, script.Critic, None).normalize(buffer.sample(20_000, np.random.default_rng(0)))
    expected = [0, 1] if script.__name__.endswith("plus") else [-1, 0]
    assert batch.reward_range.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("env_id", ["FetchPush-v4", "HandManipulateEgg-v1", "HandManipulatePenRotate-v1"])
def test_robot_rewards_equal_those_of_single_pairs(script, env_id):
    args = script.Args(env_id=env_id, num_envs=2)
    env, steps = random_steps(script, args, 2)
    reward_fn, untouched = script.probe_reward(env, steps), script.make_env(args).unwrapped
    achieved, desired = steps["reached"], np.roll(steps["reached"], -6 if "Pen" in env_id else -1, 0)
    expected = [untouched.compute_reward(a, d, {}) for a, d in zip(achieved, desired, strict=True)]
    assert reward_fn.__name__ == "batched"
    assert set(expected) == {-1, 0}
    assert reward_fn(achieved, desired).tolist() == expected
    assert reward_fn(achieved[:1], desired[:1]).tolist() == expected[:1]
    assert reward_fn(steps["reached"], steps["goal"]).tolist() == steps["reward"].tolist()
