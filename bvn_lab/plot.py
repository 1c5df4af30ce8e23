"""Learning curves with intervals over seeds, and their table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import matplotlib as mpl
import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bvn_lab.progress import Curve, read_arms
from ddpg_her_bvn import explain, fail

type Arms = dict[tuple[str, str], list[Curve]]


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% bootstrap interval of the mean over seeds, which are the first axis."""
    if len(values) == 1:
        return values[0], values[0]
    result = scipy.stats.bootstrap([values], np.mean, n_resamples=2000, batch=200, method="percentile", rng=0)
    return result.confidence_interval


def align(curves: Sequence[Curve], x: str) -> tuple[np.ndarray, np.ndarray]:
    """All seeds' success on one grid, where every one has data: a mean never changes because a seed drops out."""
    start, end = max(curve.table[x].min() for curve in curves), min(curve.table[x].max() for curve in curves)
    grid = np.unique(np.concatenate([curve.table[x] for curve in curves]))
    grid = grid[(start <= grid) & (grid <= end)]
    return grid, np.array([np.interp(grid, curve.table[x], curve.table.success_rate) for curve in curves])


def first_at(level: float, table: pd.DataFrame, x: str) -> float:
    return min(table[x][table.success_rate >= level], default=np.inf)


def time_to(level: float, curves: Sequence[Curve], x: str) -> str:
    """The median over seeds, in which one that has not reached the level counts as slower than all that have."""
    times = np.array([first_at(level, curve.table, x) for curve in curves])
    median = f"{np.median(times):,.0f}" if np.isfinite(np.median(times)) else "not reached"
    return f"{median} ({np.isfinite(times).sum()}/{len(times)})"


def summarize(arms: Arms, x: str = "step") -> str:
    rows, unit = [], "steps" if x == "step" else x
    for (env_id, label), curves in arms.items():
        last = pd.DataFrame([curve.table.iloc[-1] for curve in curves])
        low, high = interval(last.success_rate.to_numpy())
        unfinished = sum(not curve.finished for curve in curves)
        rows.append(
            {"task": env_id, "arm": label.replace("|", r"\|")}
            | {"seeds": f"{len(curves)}" + f" ({unfinished} unfinished)" * bool(unfinished)}
            | {f"{unit} to {level:.0%}": time_to(level, curves, x) for level in (0.5, 0.9)}
            | {"final success": f"{last.success_rate.mean():.2f}" + f" [{low:.2f}, {high:.2f}]" * (len(curves) > 1)}
            | {"at step": " to ".join(f"{step:,.0f}" for step in sorted({last.step.min(), last.step.max()}))}
        )
    return pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True)


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns, rows = min(count, columns), -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def colors(labels: Sequence[str]) -> dict[str, tuple[float, ...]]:
    palette = [mpl.colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2))]
    return {label: palette[i % 20] for i, label in enumerate(dict.fromkeys(labels))}


def plain(label: str) -> str:
    """Users' text, which matplotlib must not read as mathematics."""
    return label.replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    with explain(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)


def draw(arms: Arms, x: str, path: Path) -> None:
    tasks, color = list(dict.fromkeys(task for task, _ in arms)), colors([label for _, label in arms])
    figure, axes = panels(len(tasks), 3, (5.5, 4))
    for task, axis in zip(tasks, axes, strict=True):
        lines = {}
        for label, curves in ((label, curves) for (env_id, label), curves in arms.items() if env_id == task):
            grid, values = align(curves, x)
            style = "o" if len(grid) == 1 else "-"
            lines[f"{label} (n={len(curves)})"] = axis.plot(
                grid, values.mean(0), style, color=color[label], linewidth=2
            )[0]
            if len(grid):
                axis.fill_between(grid, *interval(values), color=color[label], alpha=0.2, linewidth=0)
            for curve in curves:
                axis.plot(curve.table[x], curve.table.success_rate, color=color[label], alpha=0.45, linewidth=0.7)
        axis.set(
            title=plain(task),
            xlabel="environment steps" if x == "step" else x,
            ylabel="success rate",
            ylim=(-0.02, 1.02),
        )
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.legend(lines.values(), map(plain, lines), fontsize=8)
    save_figure(figure, path)


def plot(paths: list[Path], /, x: Literal["step", "seconds"] = "step", out: Path = Path("curves.png")) -> None:
    """Draw learning curves, and print a Markdown table that is also saved beside them.

    Args:
        paths: run folders, or folders that hold them
        x: what to plot against
        out: the figure: .png, .pdf or .svg
    """
    if not paths:
        fail("name at least one run folder")
    draw(arms := read_arms(paths), x, out)
    print(table := summarize(arms, x))
    out.with_name(f"{out.name}.md").write_text(f"{table}\n", "utf-8")
