import sys

import gymnasium as gym
import imageio
import numpy as np
import pytest
import torch
from helpers import train

import ddpg_her_bvn
from bvn_lab import load_policy
from bvn_lab.__main__ import main


def test_a_loaded_policy_acts_as_the_trained_one_in_the_environments_own_range(tmp_path):
    env_id = "point_envs:Offset-v0"
    agent = torch.load(train(ddpg_her_bvn, tmp_path, env_id=env_id) / "model.pt")["agent"]
    obs, _ = gym.make(env_id).reset(seed=0)
    inputs = {"state": np.append(obs["observation"], obs["achieved_goal"]), "goal": obs["desired_goal"]}
    x = torch.cat(
        [
            (torch.tensor(x) - agent[f"{name}_normalizer.mean"]) / agent[f"{name}_normalizer.var"].sqrt()
            for name, x in inputs.items()
        ]
    ).float()
    for i in 0, 2, 4, 6:
        x = agent[f"actor.net.{i}.weight"] @ (x.relu() if i else x) + agent[f"actor.net.{i}.bias"]
    policy = load_policy(tmp_path, env_id=env_id)
    np.testing.assert_allclose(policy(obs), 30 + 20 * x.tanh(), rtol=1e-4)
    np.testing.assert_allclose(policy({key: np.stack([x, x]) for key, x in obs.items()}), [policy(obs)] * 2, rtol=1e-5)


@pytest.mark.parametrize("field", ["script", "critic", "env_id"])
def test_opening_a_run_never_imports_what_it_names(tmp_path, monkeypatch, field):
    path = train(ddpg_her_bvn, tmp_path / "run") / "model.pt"
    (tmp_path / "stranger.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    model = torch.load(path)
    model["args"]["env_id"] = "stranger:Point-v0" if field == "env_id" else "Point-v0"
    torch.save(model | {field: "stranger" if field == "script" else "stranger:Critic"}, path)
    with pytest.raises(SystemExit, match=f"If you trust it, pass --{field.replace('_', '-')} stranger"):
        load_policy(path.parent)
    assert "stranger" not in sys.modules


def test_enjoy_films_another_task_and_names_mistakes(tmp_path, capsys):
    run = str(train(ddpg_her_bvn, tmp_path / "run"))
    main(["enjoy", run, "--env-id", "point_envs:Dense-v0", "--video", "a b.mp4", "--episodes", "3"])
    assert len(imageio.mimread("a b.mp4")) == 33
    assert "in 3 episodes of point_envs:Dense-v0" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="another shape"):
        main(["enjoy", run, "--env-id", "FetchReach-v4", "--show", "nothing"])
    with pytest.raises(SystemExit, match="missing or damaged"):
        main(["enjoy", "nowhere", "--show", "nothing"])
