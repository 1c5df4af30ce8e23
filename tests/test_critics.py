import re

import pytest
import torch
from helpers import ROOT, assert_same_weights, rows, train
from torch import nn

import ddpg_her_bvn
import td3_her_bvn
from bvn_lab import jobs, load_policy
from bvn_lab.critics import CRITICS
from bvn_lab.runs import find_critic


def build(name):
    torch.manual_seed(0)
    critic = CRITICS[name](5, 2, 3, ddpg_her_bvn.Args(hidden_dim=32, latent_dim=4)).double()
    return critic, *(torch.randn(6, size, dtype=torch.float64, requires_grad=True) for size in (5, 2, 3))


@pytest.mark.parametrize("name", CRITICS)
def test_gradient_for_the_action_agrees_with_finite_differences(name):
    critic, state, action, goal = build(name)
    assert critic(state, action, goal).shape == (6,)
    assert torch.autograd.gradcheck(lambda action: critic(state, action, goal), action)
    assert torch.autograd.grad(critic(state, action, goal).sum(), action)[0].all()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("low-rank", lambda c, s, a, g: c.f(torch.cat([s, a])) @ c.phi(g)),
        ("action-in-phi", lambda c, s, a, g: c.f(torch.cat([s, a])) @ c.phi(torch.cat([a, g]))),
        ("goal-in-f", lambda c, s, a, g: c.f(torch.cat([s, a, g])) @ c.phi(g)),
        ("distance", lambda c, s, a, g: -torch.dist(c.f(torch.cat([s, a])), c.phi(torch.cat([s, g])))),
        ("linear", lambda c, s, a, g: c.head(torch.cat([c.f(torch.cat([s, a])), c.phi(torch.cat([s, g]))]))[0]),
    ],
)
def test_formula(name, formula):
    critic, *inputs = build(name)
    torch.testing.assert_close(critic(*inputs)[2], formula(critic, *(x[2] for x in inputs)))


def test_metric_residual_is_minus_a_quasimetric():
    critic, (x, y, z) = build("mrn")[0], torch.randn(3, 500, 32, dtype=torch.float64)
    assert not critic.combine(x, x).any()
    assert (-critic.combine(x, z) <= -critic.combine(x, y) - critic.combine(y, z)).all()
    assert not critic.combine(x, y).allclose(critic.combine(y, x))
    critic.symmetric = critic.asymmetric = nn.Identity()
    assert critic.combine(torch.tensor([1.0, -7.0]), torch.zeros(2)) == pytest.approx(-(5 + 1))


@pytest.mark.parametrize("name", CRITICS)
def test_plugs_into_every_script_and_is_rebuilt_by_name(script, name, tmp_path):
    train(script, tmp_path, find_critic(script, name), total_timesteps=40)
    assert rows(tmp_path)[-1]["updates"] == "4"
    obs = script.make_env(script.Args(env_id="point_envs:Point-v0")).reset(seed=0)[0]
    assert load_policy(tmp_path, env_id="point_envs:Point-v0")(obs).shape == (2,)


def test_the_mlp_critic_in_the_main_script_is_the_baseline_script(tmp_path):
    baseline = train(jobs.find_script("ddpg_her_mlp"), tmp_path / "baseline")
    assert_same_weights(baseline, train(ddpg_her_bvn, tmp_path / "plugged", CRITICS["mlp"]))


def test_the_docs_own_critic_trains_and_loads_only_when_named(tmp_path, monkeypatch):
    code = re.search(r"```python\n(# my_critic.py\n.*?)```", (ROOT / "docs/experiments.md").read_text("utf-8"), re.S)[1]
    (tmp_path / "my_critic.py").write_text(code, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    folder = train(td3_her_bvn, tmp_path / "run", find_critic(td3_her_bvn, "my_critic:Softplus"))
    with pytest.raises(SystemExit, match="pass --critic my_critic:Softplus"):
        load_policy(folder, env_id="point_envs:Point-v0")
    assert callable(load_policy(folder, env_id="point_envs:Point-v0", critic="my_critic:Softplus"))
