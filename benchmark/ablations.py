"""Forks of ddpg_her_bvn_plus.py that lack some of its changes: `python -m benchmark.ablations --help`."""

import inspect
from pathlib import Path

import tyro

import ddpg_her_bvn
import ddpg_her_bvn_plus
import ddpg_her_mlp
from tools import sync

# For each fork: the script that it takes parts from, those parts, and the edits that it makes.
# BASE lacks roaming, and each other plus_* one more change. Each full_* lacks one change of the full recipe.
BASE = "plus_without_roaming"
ABSOLUTE_GOAL = ["Agent.observe", "Agent.inputs", "Normalizer.forward"]
HIGH_VALUES = {
    "low / (1 - self.args.gamma), low)": "high / (1 - self.args.gamma), high)",
    "reward_range - low": "reward_range - high",
}
FORKS = {
    BASE: (
        ddpg_her_bvn,
        ["explore", "Actor.__init__"],
        {
            "share = rng.random((size, 1)) ** 2": "share = rng.normal(0, desired.std(0) / 2, goal.shape)",
            "between(goal, np.roll(desired, 1, 0), share)": "goal + share",
            "self.args.action_l2 * before_tanh.tanh().square() + 1e-3 * before_tanh.square()": "before_tanh.square()",
            "+ penalty.mean()": "+ self.args.action_l2 * penalty.mean()",
        },
    ),
    "plus_without_relative_goal": (ddpg_her_bvn, ABSOLUTE_GOAL, {}),
    "plus_without_selective_replay": (ddpg_her_bvn, ["HERBuffer.sample"], {}),
    "plus_without_low_values": (ddpg_her_bvn, ["Agent.actor_loss"], HIGH_VALUES),
    "plus_without_steady_networks": (
        ddpg_her_bvn,
        ["mlp", "Agent.make_optimizer", "Agent.act", "Agent.update"],
        {"next_action + 0.2 *": "next_action + 0 *"},
    ),
    "plus_with_mlp_critic": (ddpg_her_mlp, ["Critic.hidden_dim", "Critic.__init__", "Critic.forward"], {}),
    "full_without_relative_goal": (ddpg_her_bvn, ABSOLUTE_GOAL, {}),
    "full_without_low_values": (ddpg_her_bvn, [], HIGH_VALUES | {"horizon * torch.asinh(q / (0.15 * horizon))": "q"}),
}


def parent(name: str) -> str:
    return BASE if name.startswith("plus") and name != BASE else ddpg_her_bvn_plus.__name__


def fork(name: str) -> str:
    donor, taken, edits = FORKS[name]
    source = fork(BASE) if parent(name) == BASE else inspect.getsource(ddpg_her_bvn_plus)
    parts, donors = sync.split(source), sync.split(inspect.getsource(donor))
    text = "".join((parts | {part: donors[part] for part in taken}).values())
    for old, new in edits.items():
        before, after = text.split(old)  # fails unless it occurs exactly once
        text = before + new + after
    return text


def main(out: Path = Path("runs/forks")) -> None:
    """Writes the forks, which run like any script.

    Args:
        out: their folder
    """
    out.mkdir(parents=True, exist_ok=True)
    for name in FORKS:
        (out / f"{name}.py").write_text(fork(name), "utf-8")


if __name__ == "__main__":
    tyro.cli(main)
