"""The goal splits and the extension, as any library would use them."""

import pickle
from itertools import product

import controllers
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DDPG, HerReplayBuffer

from bvn_tasks import EXTENSION_TASKS, PARTS, SPLIT_TASKS

NAMES = [*map("".join, product(SPLIT_TASKS, PARTS)), *EXTENSION_TASKS]


def make(name):
    return gym.make(f"bvn_tasks:Fetch{name}-v0")


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", NAMES)
def test_passes_the_checker_and_pays_a_batch_as_it_pays_steps(name):
    env = make(name)
    check_env(env.unwrapped, skip_render_check=True)
    obs, _ = env.reset(seed=0)
    steps = [env.step(env.action_space.sample()) for _ in range(50)]
    assert [step[2:4] for step in steps] == [(False, False)] * 49 + [(False, True)]
    achieved, desired = (np.array([step[0][key] for step in steps]) for key in ("achieved_goal", "desired_goal"))
    assert env.unwrapped.compute_reward(achieved, desired, {}).tolist() == [step[1] for step in steps]
    assert env.unwrapped.compute_reward(achieved, achieved + (0, 0, 0.049), {}).tolist() == [0] * 50
    assert len(obs["observation"]) == (10 if "Reach" in name else 28 if "Bin" in name else 25)
    np.testing.assert_equal(pickle.loads(pickle.dumps(env.unwrapped)).reset(seed=0)[0], obs)


@pytest.mark.parametrize(
    ("task", "radius", "near_share"),
    [("Reach", 0.10, 0.16), ("Push", 0.15, 0.78), ("PickAndPlace", 0.20, 0.66), ("Slide", 0.20, 0.36)],
)
def test_a_split_keeps_the_start_and_only_its_part_of_the_goals(task, radius, near_share):
    whole = gym.make(f"Fetch{task}-v4")
    originals = [whole.reset(seed=seed)[0] for seed in range(400)]
    center = originals[0]["observation"][:3] + (0.4 * (task == "Slide"), 0, 0)  # from the gripper
    center[2] = originals[0]["achieved_goal"][2]
    for part, share in zip(PARTS, [0.5, 0.5, near_share, 1 - near_share], strict=True):
        env, kept = make(task + part), []
        for seed, original in enumerate(originals):
            obs, _ = env.reset(seed=seed)
            assert (obs["observation"] == original["observation"]).all()
            offset = obs["desired_goal"] - center
            inside = {"Left": offset[1], "Right": -offset[1], "Near": radius - np.linalg.norm(offset)}
            assert inside.get(part, -inside["Near"]) > -0.002
            kept.append((obs["desired_goal"] == original["desired_goal"]).all())
        assert np.mean(kept) == pytest.approx(share, abs=0.075)  # three standard errors


@pytest.mark.parametrize("task", EXTENSION_TASKS)
def test_a_scripted_controller_succeeds_and_doing_nothing_fails(task):
    env = make(task)
    assert np.mean([controllers.play(env, task, seed) for seed in range(100, 130)]) >= 0.8
    idle = []
    for seed in range(10):
        start, _ = env.reset(seed=seed)
        for _ in range(50):
            end, *_, info = env.step(np.zeros(4, np.float32))
        for key in "achieved_goal", "desired_goal":  # nothing falls, and the goal of `reset` is that of `step`
            np.testing.assert_allclose(end[key], start[key], atol=0.002)
        idle.append(info["is_success"])
    assert np.mean(idle) <= 0.1


@pytest.mark.parametrize("task", EXTENSION_TASKS)
def test_starts_and_goals(task):
    env = make(task).unwrapped
    for seed in range(100):
        obs, _ = env.reset(seed=seed)
        bodies = [{env.model.body(i).name for i in env.model.geom_bodyid[pair]} for pair in env.data.contact.geom]
        assert all(pair == {"world", "robot0:base_link"} for pair in bodies if "robot0" in str(pair))
        thing, goal = (obs[key] - env.container for key in ("achieved_goal", "desired_goal"))
        assert {
            "BinPick": np.hypot(*thing[:2]) <= 0.08,
            "BinPlace": np.hypot(*thing[:2]) >= 0.2,
            "BoxOpen": np.allclose(thing[:2], 0) and np.hypot(*goal[:2]) >= 0.2,
            "BoxClose": np.allclose(goal[:2], 0) and np.hypot(*thing[:2]) >= 0.2,
            "DrawerOpen": np.allclose([thing, goal], [(0, -0.16, 0.135), (0, -0.36, 0.135)]),
            "DrawerClose": np.allclose([thing, goal], [(0, -0.36, 0.135), (0, -0.16, 0.135)]),
        }[task]


def test_a_goal_follows_its_container():
    env = make("DrawerOpen").unwrapped
    before = env.reset(seed=0)[0]["desired_goal"]
    env.place("container", env.container + (0.1, -0.05, 0))
    np.testing.assert_allclose(env.step(np.zeros(4))[0]["desired_goal"] - before, (0.1, -0.05, 0), atol=0.001)


def test_stable_baselines3_trains_on_one():
    model = DDPG("MultiInputPolicy", make("DrawerOpen"), replay_buffer_class=HerReplayBuffer, buffer_size=500, seed=0)
    before = next(model.actor.parameters()).clone()
    assert not next(model.learn(110).actor.parameters()).equal(before)
