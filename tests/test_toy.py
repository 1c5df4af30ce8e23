import pytest
import torch

import toy_umaze as toy


def test_no_walk_enters_or_crosses_the_wall():
    torch.manual_seed(0)
    start = toy.random_points(500)
    states, _ = toy.rollout(lambda state, _: torch.randn_like(state).sign(), start, start)
    assert not toy.in_wall(states).any() and states.min() == 0 and states.max() == 1
    before, after = states[:, :-1], states[:, 1:]
    assert not toy.in_wall(torch.lerp(before, after, torch.linspace(0.01, 0.99, 30)[:, None, None, None])).any()
    assert toy.step(torch.tensor([[0.35, 0.8]]), torch.ones(1, 2)).tolist() == [pytest.approx([0.35, 0.9])]


def test_distance_along_the_maze():
    start = torch.tensor([[0.1, 0.1], [0.1, 0.8], [0.1, 0.8]])
    goal = torch.tensor([[0.9, 0.1], [0.9, 0.8], [0.7, 0.0]])
    assert toy.maze_distance(start, goal).tolist() == pytest.approx([0.8, 0.5 + 0.2 + 0.5, 0.5 + 0.5], abs=1e-4)


def test_the_wall_stands_before_a_third_of_the_goals():
    torch.manual_seed(0)
    line = torch.lerp(*toy.evaluation_tasks(), torch.linspace(0, 1, 5000)[:, None, None])
    assert toy.in_wall(line).any(0).tolist() == [True] * 100 + [False] * 200


def test_only_the_bilinear_phi_sees_the_state():
    states, action, goal = torch.rand(2, 1, 2), torch.zeros(1, 2), torch.rand(1, 2)
    for sees_state in True, False:
        agent = toy.Agent(sees_state)
        assert torch.equal(*(agent.factors(state, action, goal)[1] for state in states)) != sees_state


def test_learns_to_reach_goals():
    torch.manual_seed(0)
    assert toy.train(toy.Agent(True), 10, toy.evaluation_tasks(), "")[-1]["success_rate"] > 0.6


def test_an_old_run_is_never_overwritten(tmp_path):
    (tmp_path / "progress.csv").touch()
    with pytest.raises(SystemExit, match="already holds a run"):
        toy.main(toy.Args(run_dir=str(tmp_path)))
