"""The paper's figures, each as arms on tasks."""

import shlex
import shutil
from dataclasses import dataclass, field
from itertools import permutations, product
from pathlib import Path
from typing import Literal

import tyro

import toy_umaze
from bvn_lab.jobs import Job, Launcher, stop_if_any
from bvn_lab.plot import plot
from bvn_lab.progress import read_progress
from bvn_lab.sweep import flag_grid, make_job
from ddpg_her_bvn import fail


@dataclass
class Arm:
    label: str
    critic: str
    settings: dict[str, str] = field(default_factory=dict)
    script: str = "ddpg_her_bvn"


@dataclass
class Experiment:
    tasks: list[tuple[str | None, str]]  # (the task to pretrain on, if any; the task)
    arms: list[Arm]
    pretraining: dict[str, str] = field(default_factory=dict)


def from_scratch(*env_ids: str) -> list[tuple[str | None, str]]:
    return [(None, env_id) for env_id in env_ids]


OBJECT_TASKS = "Push", "PickAndPlace", "Slide"
FETCH = [f"Fetch{name}-v4" for name in ("Reach", *OBJECT_TASKS)]
EXTENSION = "BinPick", "BinPlace", "BoxOpen", "BoxClose", "DrawerOpen", "DrawerClose"
HAND = "BlockRotateZ", "BlockRotateParallel", "BlockRotateXYZ", "Block", "EggRotate", "Egg", "PenRotate", "Pen"
ABLATION_TASKS = from_scratch("FetchPush-v4", "FetchPickAndPlace-v4")
SPLITS = [
    (f"bvn_tasks:Fetch{name}{seen}-v0", f"bvn_tasks:Fetch{name}{unseen}-v0")
    for (seen, unseen), name in product([("Left", "Right"), ("Near", "Far")], OBJECT_TASKS)
]
BVN, MLP, LOW_RANK = Arm("BVN", "bvn"), Arm("MLP", "mlp"), Arm("f(s,a)·φ(g)", "low-rank")
SIZES = "3", "4", "8", "16"

EXPERIMENTS = {
    "fig4": Experiment(from_scratch(*FETCH, *(f"bvn_tasks:Fetch{x}-v0" for x in EXTENSION)), [BVN, MLP, LOW_RANK]),
    "fig5": Experiment(from_scratch(*(f"HandManipulate{name}-v1" for name in HAND)), [BVN, MLP, LOW_RANK]),
    # Relabelling would leak the unseen goals into pretraining.
    "fig6": Experiment([*SPLITS], [BVN, MLP, Arm("BVN, f frozen", "bvn", {"freeze-f": "true"})], {"her-ratio": "0"}),
    "fig7": Experiment(ABLATION_TASKS, [*(Arm(f"BVN, d={d}", "bvn", {"latent-dim": d}) for d in SIZES), MLP]),
    "fig8": Experiment(ABLATION_TASKS, [BVN, Arm("-‖f-φ‖", "distance", {"latent-dim": "3"}), Arm("linear", "linear")]),
    "fig9": Experiment(
        ABLATION_TASKS, [BVN, Arm("f(s,a)·φ(a,g)", "action-in-phi"), Arm("f(s,a,g)·φ(g)", "goal-in-f"), LOW_RANK]
    ),
    "fig11": Experiment(ABLATION_TASKS, [Arm(f"-‖f-φ‖, d={d}", "distance", {"latent-dim": d}) for d in SIZES]),
    "fig12": Experiment([*permutations(FETCH[1:], 2)], [BVN, MLP, Arm("BVN, f reset", "bvn", {"reset-f": "true"})]),
    "fig13": Experiment(
        from_scratch(*FETCH),
        [BVN, *(Arm(f"{name.upper()} + MLP", "mlp", script=f"{name}_her_bvn") for name in ("ddpg", "td3", "sac"))],
    ),
}
SCALES = {  # seeds, and the steps for Reach, the other Fetch tasks and Hand
    "paper": (range(11, 16), (50_000, 2_000_000, 20_000_000)),
    "small": (range(11, 14), (20_000, 300_000, 1_000_000)),
}


def umaze(out: Path, seed: int, settings: dict[str, str], dry_run: bool) -> None:
    folder = out / ",".join([f"seed{seed}", *(f"{name}={value}" for name, value in settings.items())])
    flags = [f"--{name}={value}" for name, value in ({"seed": str(seed), "run-dir": str(folder)} | settings).items()]
    if dry_run:
        print(shlex.join(["python", "-m", "toy_umaze", *flags]))
        return
    if not (folder / "umaze.png").exists():
        toy_umaze.main(tyro.cli(toy_umaze.Args, args=flags))
    shutil.copy(folder / "umaze.png", out / "fig3.png")


def final_success(job: Job) -> float:
    return read_progress(job.folder).success_rate.iloc[-1] if not job.steps_left() else -1


def experiment(
    name: Literal["fig3", "fig4", "fig5", "fig6", "fig7", "fig8", "fig9", "fig11", "fig12", "fig13"],
    /,
    scale: Literal["small", "paper"] = "small",
    seeds: tuple[int, ...] = (),
    tasks: tuple[str, ...] = (),
    flags: tuple[str, ...] = (),
    out: Path = Path("runs"),
    launcher: tyro.conf.OmitArgPrefixes[Launcher] = Launcher(),  # noqa: B008
) -> None:
    """Run the experiment behind one of the paper's figures, and draw it. Run again, it does what is left.

    Args:
        name: the figure
        scale: small is 3 seeds of 300k steps (Hand 1M); paper is 5 seeds of 2M (Hand 20M)
        seeds: in place of the scale's
        tasks: keep only the tasks whose id contains one of these
        flags: for every run, such as total-timesteps=50000
        out: the runs and the figure go in OUT/NAME-SCALE
    """
    (overrides, *others), out, seeds = flag_grid(flags), out / f"{name}-{scale}", seeds or tuple(SCALES[scale][0])
    if others:
        fail("each of an experiment's --flags takes one value; sweep takes several")
    if name == "fig3":
        return umaze(out, seeds[0], overrides, launcher.dry_run)
    plan = EXPERIMENTS[name]
    if not (chosen := [pair for pair in plan.tasks if any(part in pair[1] for part in tasks or [""])]):
        fail(f"--tasks matches none of {', '.join(env_id for _, env_id in plan.tasks)}")

    def jobs(folder: Path, arm: Arm, env_id: str, settings: dict[str, str]) -> list[Job]:
        steps = SCALES[scale][1][0 if "Reach" in env_id else 1 if "Fetch" in env_id else 2]
        settings = {"total-timesteps": str(steps), "exp-name": arm.label} | overrides | settings
        return [make_job(folder, arm.script, arm.critic, env_id, seed, settings) for seed in dict.fromkeys(seeds)]

    pretraining = {
        (source, arm.critic): jobs(out / "pretraining", arm, source, plan.pretraining)
        for (source, _), arm in product(chosen, (BVN, MLP))
        if source
    }
    failed = launcher.run(sum(pretraining.values(), []), out / "logs") if pretraining else []
    runs = []
    for (source, env_id), arm in product(chosen, plan.arms):
        start: dict[str, str] = {}
        if source:
            if any(job in failed for job in pretraining[source, arm.critic]):
                continue
            best = max(pretraining[source, arm.critic], key=final_success)
            start = {"init-from": str(best.folder), "exp-name": f"{arm.label}, from {source.rpartition(':')[2]}"}
        runs += jobs(out, arm, env_id, arm.settings | start)
    failed += launcher.run(runs, out / "logs")
    for figure, drawn in (f"{name}-pretraining", sum(pretraining.values(), [])), (name, runs):
        if not launcher.dry_run and (folders := [job.folder for job in drawn if job not in failed]):
            plot(folders, out=out / f"{figure}.png")
            print(f"The figure is {out / figure}.png")
    stop_if_any(failed)
