"""Rollouts, and the facts about gymnasium and its robots that they rest on."""

import mujoco
import numpy as np
import pytest
from helpers import random_steps, rows, train


def test_the_mujoco_mend_is_still_needed():
    """When this fails, remove the mend from make_env and from bvn_tasks."""
    assert np.int32(3) not in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE)


def test_the_pen_mend_is_still_needed(script):
    env = script.make_env(script.Args(env_id="HandManipulatePen-v1")).unwrapped
    goals = np.array([env.reset(seed=0)[0]["desired_goal"]] * 2)
    with pytest.raises(IndexError):
        env.compute_reward(goals, goals, {})


def test_rollouts_hold_whole_episodes_and_no_autoreset_step(script):
    _, steps = random_steps(script, script.Args(env_id="point_envs:Crashes-v0", num_envs=4), 30)
    last = steps["steps_left"] == 0
    episodes = np.split(np.arange(len(last)), np.flatnonzero(last)[:-1] + 1)
    assert len(episodes) == len(set(steps["state"][:, 3])) == 30
    assert len({len(episode) for episode in episodes}) > 3
    for episode in episodes:
        assert steps["state"][episode, 2].tolist() == list(range(len(episode)))  # the environment's clock
        assert (steps["state"][episode[1:]] == steps["next_state"][episode[:-1]]).all()
    np.testing.assert_allclose(steps["reached"], steps["state"][:, :2] + 0.3 * steps["action"], atol=1e-5)
    assert (steps["terminated"] == (abs(steps["reached"]).max(1) > 1)).all()


def test_actions_are_scaled_and_centred(script):
    _, steps = random_steps(script, script.Args(env_id="point_envs:Offset-v0"), 10)
    np.testing.assert_allclose(steps["reached"], steps["state"][:, :2] + 0.3 * steps["action"], atol=1e-5)


def test_an_environment_with_no_time_limit_gets_one(script):
    _, steps = random_steps(script, script.Args(env_id="point_envs:Endless-v0", max_episode_steps=7), 2)
    assert steps["steps_left"].tolist() == [6, 5, 4, 3, 2, 1, 0] * 2


def test_a_robots_round_does_not_depend_on_those_before_it(script):
    envs = script.make_envs(script.Args(env_id="FetchPush-v4"), 1)
    rounds = [
        script.rollout(envs, lambda *_, seed=seed: np.full((1, 4), 0.3 * seed), np.random.default_rng(seed), 1)
        for seed in (1, 2, 1)
    ]
    np.testing.assert_equal(rounds[0], rounds[2])


@pytest.mark.parametrize(("stay", "success"), [(True, 1), (False, 0)])
def test_success_is_read_at_the_last_step(script, stay, success):
    class Homing:
        def act(self, state, goal):
            return ((goal - state[:, :2]) / 0.3).clip(-1, 1) if stay or state[0, 2] < 9 else np.ones_like(goal)

    envs = script.make_envs(script.Args(env_id="point_envs:Point-v0"), 4)
    assert script.evaluate(envs, Homing(), np.random.default_rng(0), 10)["eval/success_rate"] == success


@pytest.mark.parametrize(
    "env_id",
    ["FetchReach-v4", "HandManipulatePen-v1", "PointMaze_UMaze-v3", "point_envs:PlusEndsOnSuccess-v0"],
)
def test_trains_past_the_first_update(script, tmp_path, env_id):
    train(script, tmp_path, env_id=env_id, num_envs=1, eval_episodes=1, total_timesteps=50, eval_every=1000)
    assert int((last := rows(tmp_path)[-1])["updates"]) >= 6
    assert np.isfinite([float(value) for value in last.values()]).all()
