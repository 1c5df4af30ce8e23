"""Is the critic right, and does the actor's gradient point anywhere?"""

import contextlib
import io
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
import tyro

from bvn_lab.measurements import Effort, Subject, factors, gradients, values
from bvn_lab.plot import colors, panels, plain, save_figure
from bvn_lab.progress import find_runs, label_arms, read_settings
from bvn_lab.runs import Code, Run, open_run
from ddpg_her_bvn import explain, fail

PANELS = [  # measure, series, title, x label, x scale, y scale
    ("pairwise cosine", "actor", "Actor's gradient: pairwise cosine", "samples", "log", "linear"),
    ("cosine to reference", "actor", "Actor's gradient: cosine to reference", "samples", "log", "linear"),
    ("pairwise cosine", "critic", "Critic's gradient: pairwise cosine", "samples", "log", "linear"),
    ("cosine to reference", "critic", "Critic's gradient: cosine to reference", "samples", "log", "linear"),
    ("value error", "TD", "TD error (RMS)", "goals", None, "linear"),
    ("value error", "true", "Error against true returns (RMS)", "goals", None, "linear"),
    ("value bias", "learned - true", "Bias: learned - true value", "goals", None, "linear"),
    ("gradient variance", "baseline", "Likelihood-ratio gradient's variance", "baseline (noise added)", None, "linear"),
    ("norm of phi", "median", "‖φ‖", "distance to the goal", "linear", "linear"),
    ("angle", "mean", "Angle between f and φ, in degrees", "action", None, "linear"),
    ("latent spectrum", "share", "Share of each latent dimension", "rank", "linear", "log"),
]


def stages(run: Run, fractions: Sequence[float], code: Code) -> Iterator[Run]:
    """The run as it was at each fraction of its steps, replayed in a folder of its own."""
    steps, saved_args = run.saved["step"], run.script.Args(**run.saved["args"])
    original = {row["step"]: row["eval_return"] for row in run.saved["rows"]}
    with tempfile.TemporaryDirectory() as folder:
        args = replace(saved_args, run_dir=folder, resume=None, track=False, capture_video=False)
        for fraction in sorted(set(fractions) - {1}):
            with contextlib.redirect_stdout(io.StringIO()):
                run.script.main(replace(args, total_timesteps=max(1, round(fraction * steps))), run.critic)
            args, stage = run.script.Args(resume=folder), open_run(Path(folder, "checkpoint.pt"), code)
            if any(original.get(row["step"], row["eval_return"]) != row["eval_return"] for row in stage.saved["rows"]):
                fail(
                    "the replay is not the run: --at needs the code, library versions and kind of machine that made it"
                )
            yield stage
    if 1 in fractions:
        yield run


def measure(run: Run, effort: Effort) -> pd.DataFrame:
    torch.set_num_threads(1)
    subject = Subject(run)
    rows = [*gradients(subject, effort), *values(subject, effort), *factors(subject)]
    table = pd.DataFrame(rows, columns=["measure", "series", "x", "value"])
    return table.assign(step=run.saved["step"], batch_size=subject.args.batch_size)


def draw(table: pd.DataFrame, path: Path) -> None:
    """A line for each run and step, in its label's colour."""
    shown = [panel for panel in PANELS if (table.measure == panel[0]).any()]
    (figure, axes), color, lines = panels(len(shown), 4, (4.2, 3.3)), colors(list(table.label)), {}
    for axis, (name, series, title, x_label, x_scale, y_scale) in zip(axes, shown, strict=True):
        rows = table[(table.measure == name) & (table.series == series)]
        for (label, *_), line in rows.groupby(["label", "run", "step"], sort=False):
            x = line.x.astype(float if x_scale else str)
            lines[label] = axis.plot(x, line.value, "o-", color=color[label], markersize=4, alpha=0.8)[0]
        if x_scale == "log":
            axis.set(xscale="log", ylim=(-0.1, 1.02))
            for size in rows.batch_size.unique():
                lines["the run's batch size"] = axis.axvline(size, color="gray", linestyle=":")
        if name.startswith("value"):
            axis.axhline(0, color="gray", linewidth=0.8)
        axis.set(title=title, xlabel=x_label, yscale=y_scale)
    figure.legend(lines.values(), map(plain, lines), loc="outside upper center", ncols=5)
    save_figure(figure, path)


def diagnose(
    run_dirs: list[Path],
    /,
    at: tuple[float, ...] = (1.0,),
    out: Path = Path("diagnose.png"),
    effort: tyro.conf.OmitArgPrefixes[Effort] = Effort(),  # noqa: B008
    code: tyro.conf.OmitArgPrefixes[Code] = Code(),  # noqa: B008
) -> None:
    """Measure runs' gradients, values and factors. Writes diagnose.csv and diagnose.png into each run's folder.

    Args:
        run_dirs: run folders, or folders that hold them
        at: stages of training, from 0 to 1; those before 1 are reached by training again
        out: the figure that compares several runs
    """
    if not run_dirs or not at or not all(0 <= fraction <= 1 for fraction in at):
        fail("name at least one run folder, and give --at fractions from 0 to 1")
    if min(vars(effort).values()) < 2:
        fail("--repeats, --max-samples and --probes must each be at least 2")
    folders, tables = find_runs(run_dirs), list[pd.DataFrame]()
    settings = [read_settings(folder) for folder in folders]
    for folder, about, label in zip(folders, settings, label_arms(settings), strict=True):
        run = open_run(folder / "checkpoint.pt", code)
        if not run.saved["rows"]:
            fail(f"{folder} has no evaluation yet, so its checkpoint holds nothing to examine")
        if run.agent.args.env_id != run.saved["args"]["env_id"]:
            fail(f"{folder} can be examined only on its own task, {run.saved['args']['env_id']}")
        parts = [measure(stage, effort) for stage in stages(run, at, code)]
        table = pd.concat(part.assign(stage=stage) for part, stage in zip(parts, sorted(set(at)), strict=True))
        with explain(f"cannot write into {folder}"):
            table.to_csv(folder / "diagnose.csv", index=False)
        draw(table.assign(run=0, label=table.step.map("step {:,}".format)), folder / "diagnose.png")
        print(f"Wrote {folder / 'diagnose.png'} and diagnose.csv")
        labels = table.stage.map(lambda x: f" at {x:.0%}" * (len(at) > 1))
        tables.append(table.assign(run=len(tables), label=f"{about['env_id']} {label}" + labels))
    if len(tables) > 1:
        draw(pd.concat(tables), out)
        print(f"Wrote {out}")
