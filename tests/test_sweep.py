"""Sweeps, and the experiments that are built on them."""

import json
import shlex
from pathlib import Path

import pytest
import submitit
from helpers import ENVIRON, TINY, assert_same_weights, rows, train

import ddpg_her_bvn
from bvn_lab import experiments, jobs
from bvn_lab.__main__ import main
from bvn_lab.critics import CRITICS
from bvn_lab.sweep import folder_name

FLAGS = [f"{name}={value}" for name, value in TINY.items() if name != "env_id"]
SWEEP = ["sweep", "--env-ids", "point_envs:Point-v0", "--seeds", "1", "--out", "my runs", "--flags", *FLAGS]


def test_a_sweep_resumes_skips_and_reports_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", ENVIRON["PYTHONPATH"])
    main([*(word.replace("timesteps=120", "timesteps=40") for word in SWEEP), "--critics", "mlp", "--dry-run"])
    main(shlex.split(capsys.readouterr().out.removeprefix("python -m bvn_lab")))
    (folder,) = tmp_path.glob("my runs/*/*/seed1")
    assert [row["step"] for row in rows(folder)] == ["40"]

    with pytest.raises(SystemExit, match="1 of the runs failed"):
        main([*SWEEP, "--critics", "mlp", "--env-ids", "point_envs:ReadsInfo-v0", "point_envs:Point-v0"])
    assert "failed: compute_reward reads `info`" in capsys.readouterr().err
    assert_same_weights(folder, train(ddpg_her_bvn, tmp_path / "whole", CRITICS["mlp"]))

    written = (folder / "checkpoint.pt").stat().st_mtime_ns
    main([*SWEEP, "--critics", "mlp"])
    assert (folder / "checkpoint.pt").stat().st_mtime_ns == written


def test_a_dry_run_prints_the_grid_and_writes_nothing(tmp_path, capsys):
    grid = [
        "--scripts",
        "ddpg_her_mlp",
        "sac_her_bvn.py",
        "--seeds",
        "1",
        "2",
        "1",
        "--flags",
        "tau=0.1,0.2",
        "cuda=false",
    ]
    main(["sweep", "--env-ids", "FetchPush-v4", *grid, "exp-name=a,b; $(c)", "--dry-run"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len(commands) == len({words[-1] for words in commands}) == 8
    assert commands[-1][:-1] == [
        *["python", "-m", "sac_her_bvn", "--env-id=FetchPush-v4", "--seed=2", "--tau=0.2", "--no-cuda"],
        "--exp-name=a,b; $(c)",
    ]
    assert not list(tmp_path.iterdir())


def test_different_texts_get_different_safe_folders():
    names = [folder_name(text) for text in ("a/b", "a_b", "a:b", "x" * 300, "x" * 301)]
    assert len(set(names)) == 5 and not any("/" in name or len(name) > 120 for name in names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scripts", "ppo"], "ppo is not one of"),
        (["--critics", "bilinaer"], "is not one of bvn"),
        (["--flags", "gama=0.9"], "no flag --gama"),
        (["--flags", "gamma=2"], "--gamma is 2"),
        (["--flags", "gamma"], "name=value"),
        (["--flags", "seed=1,2"], "--seeds"),
        (["--workers", "0"], "--workers"),
        (["--env-ids", "FetchPush-v1"], "FetchPush-v4"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        main([*SWEEP, *words])
    assert not list(tmp_path.iterdir())


@pytest.fixture
def in_this_process(monkeypatch):
    """Saves the start-up of a process for each run."""
    monkeypatch.setattr(jobs.Launcher, "executor", lambda _, logs: submitit.DebugExecutor(logs))
    monkeypatch.setattr(jobs, "POLL_SECONDS", 0)


@pytest.mark.parametrize(
    ("name", "task", "count"),
    [
        ("fig4", "DrawerOpen", 3),
        ("fig5", "PenRotate", 3),
        ("fig7", "Push", 5),
        ("fig8", "Push", 3),
        ("fig9", "Push", 4),
        ("fig11", "Push", 4),
        ("fig12", "Slide", 6),
        ("fig13", "Reach", 4),
    ],
)
def test_each_experiment_ends_in_its_figure(in_this_process, name, task, count):
    flags = [
        "total-timesteps=50",
        "num-envs=1",
        "learning-starts=40",
        "eval-episodes=1",
        "batch-size=8",
        "hidden-dim=8",
    ]
    main(["experiment", name, "--tasks", task, "--seeds", "1", "--flags", *flags])
    assert Path(f"runs/{name}-small/{name}.png").exists()
    assert len(Path(f"runs/{name}-small/{name}.png.md").read_text("utf-8").splitlines()) == 2 + count


def test_generalisation_pretrains_without_her_and_tunes_the_best_seed(in_this_process, monkeypatch):
    monkeypatch.setattr(experiments.EXPERIMENTS["fig6"], "tasks", [("point_envs:Point-v0", "point_envs:Dense-v0")])
    main(["experiment", "fig6", "--flags", *FLAGS, "her-ratio=0.8"])
    runs = {path.parent: json.loads(path.read_text()) for path in Path("runs").rglob("args.json")}
    tuned = [run for run in runs.values() if run["init_from"]]
    assert (len(runs), len(tuned), sum(run["freeze_f"] for run in tuned)) == (15, 9, 3)
    for run in tuned:
        source = Path(run["init_from"])
        assert (run["her_ratio"], runs[source]["her_ratio"], runs[source]["critic"]) == (0.8, 0, run["critic"])
        success = {folder: float(rows(folder)[-1]["success_rate"]) for folder in runs if folder.parent == source.parent}
        assert success[source] == max(success.values())


@pytest.mark.parametrize(("name", "count"), [("fig4", 150), ("fig5", 120), ("fig6", 150), ("fig12", 120)])
def test_the_papers_scale_names_real_tasks(name, count, capsys):
    main(["experiment", name, "--scale", "paper", "--dry-run"])
    assert len(capsys.readouterr().out.splitlines()) == count


def test_the_toy_experiment():
    main(["experiment", "fig3", "--flags", "rounds=1"])
    (folder,) = Path("runs/fig3-small").glob("seed*")
    assert Path("runs/fig3-small/fig3.png").read_bytes() == (folder / "umaze.png").read_bytes()
    assert rows(folder)[-1]["updates"] == "200"
