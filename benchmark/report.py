"""Redraws the docs' plots and rewrites their tables from the CSV files here: `python -m benchmark.report`."""

import re
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

import ddpg_her_bvn
from benchmark import ablations
from bvn_lab import diagnose, plot
from bvn_lab.progress import Curve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PLUS = "ddpg_her_bvn_plus"
LOWER_BARS = {"FetchSlide-v4": 0.5, "HandManipulateEggRotate-v1": 0.8, "HandManipulateEgg-v1": 0.5}  # the rest: 90%


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(ROOT / "benchmark" / f"{name}.csv")


def describe(arm: pd.DataFrame, success: float = 0.9) -> dict[str, str]:
    """A run that has not reached this success counts as slower than all that have."""
    runs = [run for _, run in arm.groupby("seed")]
    steps = [plot.first_at(success, run, "step") for run in runs]
    each = [
        f"{step / 1000:g}k" if step < np.inf else f"{run.success_rate.iloc[-1]:.0%} at {run.step.max() / 1000:g}k"
        for step, run in zip(steps, runs, strict=True)
    ]
    median, timed = np.median(steps), arm.dropna(subset="seconds").groupby("seed").last()
    minutes = median * (timed.seconds / timed.step).mean() / 60
    return {
        "median steps": f"{median / 1000:g}k" if np.isfinite(median) else "not reached",
        "minutes": f"{minutes:.1f}" if np.isfinite(minutes) else "",
        "each seed, from 11 up": ", ".join(each),
    }


def mean_and_interval(seeds: pd.Series) -> str:
    low, high = plot.interval(seeds.to_numpy())
    return f"{seeds.mean():.2f} [{low:.2f}, {high:.2f}]"


def scripts_curves() -> pd.DataFrame:
    curves = read("curves").query("script.str.contains('_her_') and not env_id.str.startswith('bvn_tasks')")
    return curves.sort_values(["env_id", "script"], kind="stable")


def steps_table() -> pd.DataFrame:
    rows = []
    for (task, script), arm in scripts_curves().groupby(["env_id", "script"]):
        bar = LOWER_BARS.get(str(task), 0.9)
        rows.append({"task": task, "success": f"{bar:.0%}", "script": f"`{script}.py`"} | describe(arm, bar))
    return pd.DataFrame(rows)


def headline_table() -> pd.DataFrame:
    table = steps_table()
    return table[table.script.str.contains("ddpg_her_bvn") & (table.task != "FetchReach-v4")]


def hard_tasks_table() -> pd.DataFrame:
    arms = read("curves").query("script == @PLUS and env_id.str.contains('Slide|Rotate')").groupby("env_id")
    return pd.DataFrame(
        {"task": task, "success": f"{bar:.0%}"} | describe(arm, bar)
        for task, arm in arms
        for bar in (0.5, 0.8)
        if bar != LOWER_BARS.get(str(task))  # that row is in the steps table
    )


def roaming_table() -> pd.DataFrame:
    names = {PLUS: "all changes", ablations.BASE: "without roaming", "full_without_low_values": "without low values"}
    curves = read("curves").query("env_id in ('FetchPush-v4', 'FetchPickAndPlace-v4')")
    arms = curves[curves.script.isin(names)].groupby(["env_id", "script"])
    return pd.DataFrame([{"task": task, "recipe": names[str(script)]} | describe(arm) for (task, script), arm in arms])


def ablation_row(script: object, cells: dict[str, pd.Series]) -> dict[str, str]:
    names = {PLUS: "all changes", ablations.BASE: "the other changes"}
    name = names.get(str(script), str(script).partition("_")[2].replace("_", " "))
    return {"recipe": name} | {title: ", ".join(map("{:.0%}".format, seeds)) for title, seeds in cells.items()}


def ablations_table() -> pd.DataFrame:
    rows = []
    curves = read("curves").query("script.str.startswith('plus') and env_id == 'FetchPush-v4' and seed <= 13")
    for script, arm in curves.query("step <= 25_000").groupby("script"):
        best, moved = arm.groupby("seed").success_rate.max(), arm.query("step == 20_000").moved_rate
        cells = {"best success by 25k steps": best, "episodes that move the block, at 20k": moved}
        rows.append(ablation_row(script, cells))
    return pd.DataFrame(rows).sort_values("recipe")


def hand_ablations_table() -> pd.DataFrame:
    curves = read("curves").query("env_id == 'HandManipulateBlockRotateZ-v1' and step <= 100_000")
    rows = []
    for script, arm in curves.query("script == @PLUS or script.str.startswith('full')").groupby("script"):
        last, mean = arm.query("step == 100_000").success_rate, arm.groupby("seed").success_rate.mean()
        cells = {"success at 100k steps": last, "mean of the five evaluations up to there": mean}
        rows.append(ablation_row(script, cells))
    return pd.DataFrame(rows)


def falls_table() -> pd.DataFrame:
    curves = read("curves").query("env_id == 'HandManipulateEgg-v1' and 400_000 < step <= 600_000")
    means = curves.groupby("script").success_rate.mean().map("{:.1%}".format)
    names = {PLUS: "all changes", "egg_with_falls": "with `lost` always false"}
    return means.rename(names).rename_axis("recipe").reset_index(name="mean success on Egg from 420k to 600k steps")


def decay_table() -> pd.DataFrame:
    names = {PLUS: "falling", "full_with_constant_rate": "constant"}
    first_fall = {"FetchSlide-v4": 102_000, "HandManipulateEgg-v1": 877_000}  # in steps
    curves, rows = read("curves").query("script in @names and env_id in @first_fall"), []
    for (task, seed, script), run in curves.groupby(["env_id", "seed", "script"]):
        is_after = run.step > first_fall[str(task)]
        if is_after.any():
            before, after = run.success_rate[~is_after].tail(10).mean(), run.success_rate[is_after].mean()
            row = {"task": task, "seed": seed, "learning rate": names[str(script)], "before": f"{before:.0%}"}
            rows.append(row | {"after": f"{after:.0%}", "run until": f"{run.step.max() / 1000:g}k"})
    return pd.DataFrame(rows)


def settings_table() -> pd.DataFrame:
    names = {"ddpg_her_bvn": "bvn_with_defaults", "ddpg_her_mlp": "mlp_with_defaults"}
    curves = read("curves").replace({"script": names}).query("script.str.match('(bvn|mlp)_with_')")
    rows = []
    for name, arm in curves.query("env_id == 'FetchPush-v4'").groupby("script"):
        critic, settings = str(name).split("_with_")
        row = {"critic": critic.upper(), "settings": settings.replace("_", " ")}
        seeds = ", ".join(map(str, sorted(arm.seed.unique())))
        rows.append(row | {"seeds": seeds, "steps to 90% on Push": describe(arm)["each seed, from 11 up"]})
    return pd.DataFrame(rows)


def compare(task: str, title: str, names: dict[str, str]) -> pd.DataFrame:
    """At the last step that every run has."""
    env_id = f"Fetch{task}-v4"
    curves, bar = read("curves").query("script in @names and env_id == @env_id"), LOWER_BARS.get(env_id, 0.9)
    rows, last = [], curves.groupby(["script", "seed"]).step.max().min()
    for name, arm in curves.groupby(curves.script.map(names)):
        success = mean_and_interval(arm.success_rate[arm.step == last])
        row = {title: name, f"success on {task} at {last / 1000:g}k steps": success}
        rows.append(row | {f"steps to {bar:.0%}, from seed 11 up": describe(arm, bar)["each seed, from 11 up"]})
    return pd.DataFrame(rows)


def critics_table() -> pd.DataFrame:
    names = {
        "ddpg_her_bvn": "BVN",
        **{f"bvn_latent_{size}": f"BVN, latent size {size}" for size in (3, 4, 8)},
        "ddpg_her_mlp": "MLP",
        "bvn_low-rank": "`f(s,a)ᵀφ(g)`",
        "bvn_action-in-phi": "`f(s,a)ᵀφ(a,g)`",
        "bvn_goal-in-f": "`f(s,a,g)ᵀφ(g)`",
        "bvn_distance": "`-‖f - φ‖`, latent size 3",
        "bvn_linear": "`wᵀf + vᵀφ`",
        "bvn_mrn": "metric residual network",
    }
    return compare("Push", "critic", names)


def pick_table() -> pd.DataFrame:
    return compare("PickAndPlace", "critic", {"ddpg_her_bvn": "BVN", "ddpg_her_mlp": "MLP"})


def transfer_table() -> pd.DataFrame:
    names = {
        "ddpg_her_bvn": "BVN, from scratch",
        "bvn_from_push": "BVN, from Push",
        "bvn_from_push_f_reset": "BVN, from Push, f reset",
        "ddpg_her_mlp": "MLP, from scratch",
        "mlp_from_push": "MLP, from Push",
    }
    return compare("PickAndPlace", "critic", names)


def slide_table() -> pd.DataFrame:
    return compare("Slide", "critic", {"ddpg_her_bvn": "BVN", "ddpg_her_mlp": "MLP"})


def algorithms_table() -> pd.DataFrame:
    names = {
        "ddpg_her_bvn": "DDPG, BVN",
        "ddpg_her_mlp": "DDPG, MLP",
        "td3_her_bvn": "TD3, BVN",
        "td3_mlp": "TD3, MLP",
        "td3_mlp_as_ddpg": "TD3, MLP, DDPG's settings",
        "sac_her_bvn": "SAC, BVN",
        "sac_mlp": "SAC, MLP",
    }
    return compare("Push", "algorithm and critic", names)


def extension_table() -> pd.DataFrame:
    curves = read("curves").query("script.str.contains('_her_') and env_id.str.startswith('bvn_tasks')")
    return pd.DataFrame(
        {"task": str(task).removeprefix("bvn_tasks:"), "script": f"`{script}.py`"}
        | {"steps to 90%": describe(run)["each seed, from 11 up"], "best success": f"{run.success_rate.max():.0%}"}
        for (task, script), run in curves.groupby(["env_id", "script"])
    )


def pretraining_table() -> pd.DataFrame:
    arms = read("curves").query("script.str.endswith('_without_hindsight')").groupby(["env_id", "script"])
    return pd.DataFrame(
        {"task": str(task).removeprefix("bvn_tasks:"), "critic": str(script)[:3].upper()} | describe(arm)
        for (task, script), arm in arms
    ).drop(columns="minutes")


def splits_table() -> pd.DataFrame:
    names = {"bvn_tuned": "BVN", "bvn_frozen": "BVN, f frozen", "mlp_tuned": "MLP"}
    rows = []
    for (task, script), arm in read("curves").query("script in @names").groupby(["env_id", "script"]):
        is_before = arm.step == arm.step.min()  # the first evaluation comes before the first update
        before, during = arm[is_before].success_rate, arm[~is_before].groupby("seed").success_rate.mean()
        row = {"task": str(task).removeprefix("bvn_tasks:"), "critic": names[str(script)], "seeds": len(before)}
        rows.append(row | {"before fine-tuning": mean_and_interval(before), "during it": mean_and_interval(during)})
    return pd.DataFrame(rows).sort_values(["task", "critic"])


def umaze_table() -> pd.DataFrame:
    titles = {
        "success_rate": "success",
        "correlation": "correlation of ‖φ‖ with the distance along the maze",
        "policy_angle": "mean angle of f and φ in degrees, for the policy's action",
        "random_angle": "the same, for a random action",
        "share_policy_smaller": "share of states where the policy's angle is the smaller",
    }
    ranges = read("umaze").groupby("critic")[list(titles)].agg(lambda x: f"{x.min():.3g}-{x.max():.3g}").T
    critics = {"bilinear": "`f(s,a)ᵀφ(s,g)`", "low-rank": "`f(s,a)ᵀφ(g)`"}
    return ranges.rename(index=titles, columns=critics).reset_index(names="")


def diagnose_table() -> pd.DataFrame:
    value = read("diagnose").set_index(["measure", "series", "x", "critic", "seed"]).value.sort_index()
    variance = value["gradient variance", "baseline"]
    cosine, error, bias = value["cosine to reference"], value["value error"], value["value bias", "learned - true"]
    rows = {
        "success": (value["progress", "success_rate"], ".0%"),
        "training episodes that move the block": (value["progress", "moved_rate"], ".0%"),
        "actor's gradient, cosine to the reference at batch 256": (cosine["actor", "256"], ".2f"),
        "critic's gradient, the same": (cosine["critic", "256"], ".2f"),
        "TD error, task's goals": (error["TD", "task"], ".2f"),
        "error against true returns, task's goals": (error["true", "task"], ".0f"),
        **{f"bias, {goals} goals": (bias[goals], "+.0f") for goals in ("task", "relabelled", "unseen")},
        **{f"variance left by the {x} baseline": (variance[x] / variance["none"], ".0%") for x in ("learned", "true")},
    }
    return pd.DataFrame(
        {"": title} | {critic: f"{seeds.min():{form}} to {seeds.max():{form}}" for critic, seeds in x.groupby("critic")}
        for title, (x, form) in rows.items()
    )


def speed_table() -> pd.DataFrame:
    return read("speed")[["CPU", "algorithm", "task", "batch_size", "cores", "ours", "SB3", "SBX", "share of floor"]]


def ratios_table() -> pd.DataFrame:
    ratios = read("speed").set_index("CPU").filter(like=" / ").groupby("CPU", sort=False)
    return ratios.agg(lambda x: f"{geometric_mean(x):.2f} ({x.min():.2f})").reset_index()


def precision_table() -> pd.DataFrame:
    arms = read("precision").assign(seconds=np.nan).groupby(["script", "precision"])
    rows = [{"script": f"`{script}.py`", "precision": precision} | describe(arm) for (script, precision), arm in arms]
    return pd.DataFrame(rows).drop(columns="minutes").rename(columns=lambda x: x.split(",")[0])


def overheads_table() -> pd.DataFrame:
    return read("overheads")


def with_tables(page: str) -> str:
    """Each `<!-- NAME_table -->` is followed by what that function returns."""

    def table(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{globals()[match[1]]().to_markdown(index=False, disable_numparse=True)}\n"

    return re.sub(r"<!-- (\w+_table) -->\n(\|.*\n)*", table, page)


def main() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    arms = scripts_curves().query("env_id != 'FetchReach-v4'").groupby(["env_id", "script"])
    curves = {key: [Curve(run, True) for _, run in arm.groupby("seed")] for key, arm in arms}
    plot.draw(curves, "step", ROOT / "docs/curves.png")
    measured = read("diagnose").rename(columns={"critic": "label", "seed": "run"})
    diagnose.draw(measured.assign(batch_size=ddpg_her_bvn.Args.batch_size), ROOT / "docs/diagnose.png")


if __name__ == "__main__":
    main()
