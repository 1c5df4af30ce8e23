"""The ablations' forks, and the way from runs to the docs' tables."""

import importlib
import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
from helpers import ENVIRON, assert_same_weights, new_agent, random_batch, rows, train

import ddpg_her_bvn_plus
from benchmark import ablations, emulate_bf16, record, report


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_docs_tables_are_the_csv_files(page):
    text = page.read_text("utf-8")
    assert report.with_tables(text) == text, "run python -m benchmark.report"


def test_a_stale_table_is_rewritten():
    page = report.with_tables("a\n<!-- umaze_table -->\n| old |\n\nb\n")
    assert page.startswith("a\n<!-- umaze_table -->\n|") and page.endswith("|\n\nb\n")
    assert "old" not in page and "0.89-0.99" in page


def test_a_seed_that_never_got_there_counts_as_slowest():
    points = [(1, 1000, 60, 0.9), (2, 1000, 60, 0.2), (2, 5000, 300, 0.95), (2, 6000, 360, 1), (3, 2000, 90, 0.4)]
    arm = pd.DataFrame(points, columns=["seed", "step", "seconds", "success_rate"])
    assert list(report.describe(arm).values()) == ["5k", "4.6", "1k, 5k, 40% at 2k"]  # 55 ms a step
    assert list(report.describe(arm, 0.4).values()) == ["2k", "1.8", "1k, 5k, 2k"]


def test_critics_are_compared_where_every_seed_still_runs(monkeypatch):
    runs = {("bvn", 1): [0.1, 0.9], ("bvn", 2): [0.2, 0.5, 1], ("mlp", 1): [0, 0.1, 0.2], ("mlp", 2): [0, 0.3, 0.4]}
    curves = pd.DataFrame(
        {"script": f"ddpg_her_{critic}", "env_id": "FetchPush-v4", "seed": seed, "step": 1000 * i, "success_rate": rate}
        for (critic, seed), rates in runs.items()
        for i, rate in enumerate(rates, 1)
    )
    monkeypatch.setattr(report, "read", lambda name: curves.assign(seconds=1))
    table = report.critics_table()
    assert table["success on Push at 2k steps"].tolist() == ["0.70 [0.50, 0.90]", "0.20 [0.10, 0.30]"]
    assert table["steps to 90%, from seed 11 up"].tolist() == ["2k, 3k", "20% at 3k, 40% at 3k"]
    curves["env_id"] = "FetchSlide-v4"
    assert report.slide_table()["steps to 50%, from seed 11 up"].tolist() == ["2k, 2k", "20% at 3k, 40% at 3k"]


def test_fine_tuning_is_read_apart_from_the_evaluation_before_it(monkeypatch):
    curves = pd.DataFrame(
        {"script": "bvn_frozen", "env_id": "bvn_tasks:Far", "seed": seed, "step": 1000 * i, "success_rate": rate}
        for seed, rates in enumerate([[0.1, 0.4, 0.6], [0.3, 0.8, 1]])
        for i, rate in enumerate(rates, 1)
    )
    monkeypatch.setattr(report, "read", lambda name: curves)
    (row,) = report.splits_table().to_numpy().tolist()
    assert row == ["Far", "BVN, f frozen", 2, "0.20 [0.10, 0.30]", "0.70 [0.50, 0.90]"]


def test_success_is_compared_either_side_of_the_learning_rates_first_fall(monkeypatch):
    steps, rates = range(50_000, 115_000, 5000), [0, *[0.4, 0.6] * 5, 0.7, 0.9]
    run = {"script": report.PLUS, "env_id": "FetchSlide-v4", "seed": 1, "step": steps, "success_rate": rates}
    monkeypatch.setattr(report, "read", lambda name: pd.DataFrame(run))
    assert report.decay_table().to_numpy().tolist() == [["FetchSlide-v4", 1, "falling", "50%", "80%", "110k"]]


def test_recording_a_run_again_replaces_it_and_keeps_the_others(tmp_path):
    curves = tmp_path / "curves.csv"
    curves.write_bytes(record.CURVES.read_bytes())
    folder = train(ddpg_her_bvn_plus, tmp_path / "run", exp_name="tiny")
    for commit in "0123456", "0012e34":
        record.record([folder], commit, curves)
    added = sorted(set(curves.read_text().splitlines()) - set(record.CURVES.read_text().splitlines()))
    assert len(curves.read_text().splitlines()) == len(record.CURVES.read_text().splitlines()) + len(rows(folder))
    assert [line.split(",")[3::4] for line in added] == [[step, "0012e34"] for step in ("120", "40", "80")]


def test_a_run_without_an_evaluation_is_not_recorded(tmp_path):
    folder, curves = train(ddpg_her_bvn_plus, tmp_path / "run", exp_name="tiny"), tmp_path / "curves.csv"
    curves.write_bytes(record.CURVES.read_bytes())
    (folder / "progress.csv").write_text("step,updates,seconds,success_rate\n")
    with pytest.raises(SystemExit, match="no evaluation yet"):
        record.record([folder], "abc", curves)
    assert curves.read_bytes() == record.CURVES.read_bytes()


@pytest.mark.parametrize("change", [{}, {"latent_dim": 3}, {"eval_every": 7}, {"critic": "a:B"}, {"script": "fork"}])
def test_only_a_run_with_the_defaults_is_recorded_under_a_scripts_name(script, tmp_path, change):
    folder, curves = tmp_path / "run", tmp_path / "curves.csv"
    curves.write_text(header := record.CURVES.read_text().splitlines()[0])
    script.main(script.Args("point_envs:Point-v0", seed=11, total_timesteps=1, run_dir=str(folder)))
    (folder / "args.json").write_text(json.dumps(json.loads((folder / "args.json").read_text()) | change))
    if change:
        with pytest.raises(SystemExit, match=f"its own {next(iter(change))}, so"):
            record.record([folder], "abc", curves)
        assert curves.read_text() == header
    else:
        record.record([folder], "abc", curves)
        assert pd.read_csv(curves).script.tolist() == [script.__name__]


@pytest.mark.parametrize("name", ablations.FORKS)
def test_each_fork_trains_and_differs(name, tmp_path, monkeypatch):
    ablations.main(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    folders = [train(importlib.import_module(x), tmp_path / x) for x in (name, ablations.parent(name))]
    with pytest.raises(AssertionError):
        assert_same_weights(*folders)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_a_contenders_peak_memory_is_not_its_parents():
    words = [sys.executable, "-c", "from benchmark.contenders import peak_megabytes; print(peak_megabytes())"]
    assert 1 < float(subprocess.check_output(words, env=ENVIRON)) < 100  # this process holds torch


def test_emulated_bf16_gives_the_gradients_of_torchs_own(script, monkeypatch):
    def gradients(precision):
        agent = new_agent(script)
        agent.args.precision = precision
        agent.update(random_batch(script), agent.make_optimizer(), 10)
        return torch.cat([weight.grad.flatten() for weight in agent.parameters() if weight.grad is not None])

    fp32, bf16 = gradients("fp32"), gradients("bf16")
    monkeypatch.setattr(torch.nn.Linear, "forward", emulate_bf16.linear)
    assert (gradients("bf16") - bf16).norm() < 0.2 * (fp32 - bf16).norm()  # sums in another order may round apart
    assert torch.equal(gradients("fp32"), fp32)
