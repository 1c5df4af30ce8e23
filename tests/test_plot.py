import json
from pathlib import Path

import numpy as np
import pytest

from bvn_lab.__main__ import main
from bvn_lab.plot import align, interval, summarize
from bvn_lab.progress import read_arms, read_progress


def write_run(name, success, seed=1, **settings):
    (folder := Path("runs", name)).mkdir(parents=True)
    about = {"env_id": "Task-v0", "exp_name": "ours", "critic": "Critic", "tau": 0.4, "versions": {"mujoco": "4"}}
    (folder / "args.json").write_text(json.dumps(about | {"seed": seed, "total_timesteps": 3000} | settings))
    lines = [f"{1000 * i},{i},{2.5 * i},{value}\n" for i, value in enumerate(success, 1)]
    (folder / "progress.csv").write_text("".join(["step,updates,seconds,success_rate\n", *lines]))
    return folder


def cells(table):
    return [[cell.strip() for cell in line.split(" | ")[1:]] for line in table.replace(" |\n", "\n").splitlines()[2:]]


def test_table_and_mean_with_unequal_and_unfinished_runs():
    write_run("a", [0.0, 0.6, 1.0], seed=1)
    write_run("b", [0.5, 0.9, 0.8], seed=2)
    write_run("c", [0.1, 0.3], seed=3)
    write_run("d", [], seed=4)
    arms = read_arms([Path("runs")])
    assert cells(summarize(arms) + "\n") == [
        ["ours", "3 (1 unfinished)", "2,000 (2/3)", "3,000 (2/3)", "0.70 [0.30, 1.00]", "2,000 to 3,000"]
    ]
    grid, values = align(arms["Task-v0", "ours"], "seconds")
    assert (grid.tolist(), values.mean(0).tolist()) == ([2.5, 5], pytest.approx([0.2, 0.6]))


def test_other_settings_are_never_seeds_and_a_repeated_seed_counts_once():
    write_run("a", [0.1])
    write_run("a again", [0.1, 0.2], total_timesteps=9000)
    write_run("b", [0.1], seed=2, tau=0.05)
    write_run("c", [0.1], seed=3, versions={"mujoco": "3"})
    write_run("d", [0.1], seed=4, env_id="Other-v0")
    assert {key: [len(c.table) for c in curves] for key, curves in read_arms([Path("runs"), Path()]).items()} == {
        ("Task-v0", "ours tau=0.4 mujoco=4"): [2],
        ("Task-v0", "ours tau=0.05 mujoco=4"): [1],
        ("Task-v0", "ours tau=0.4 mujoco=3"): [1],
        ("Other-v0", "ours"): [1],
    }


def test_a_label_names_a_critic_as_users_type_it_and_only_if_it_is_not_the_scripts_own():
    write_run("a", [0.1])
    write_run("b", [0.1], critic="bvn_lab.critics:LowRank")
    assert [label for _, label in read_arms([Path("runs")])] == ["ours", "ours critic=low-rank"]


def test_the_interval_is_near_the_normal_one_for_many_seeds():
    values = np.random.default_rng(0).normal(size=(200, 1))
    expected = values.mean() + 1.96 * np.array([-1, 1]) * values.std() / np.sqrt(200)
    assert np.ravel(interval(values)) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("step,seconds,success_rate\r\n10000,1234.5,0.25\r\n20000,2500,1\r\n,,\r\n", "utf-8-sig"),
        ("step;seconds;success_rate\n10000;1234,5;0,25\n20000;2500;1\n", "cp1252"),
        ("sep=;\nstep;seconds;success_rate\n10.000;1.234,5;25%\n20.000;2.500;100%\n", "utf-8"),
        ('Step,Seconds,Success_rate\n"20,000","2,500",100%\n"10,000","1,234.5",25.00%\n', "utf-8"),
        ("step\tseconds\tsuccess_rate\n1.00E+04\t1234.5\t0.25\n2.00E+04\t2500\t1\n", "utf-16"),
    ],
)
def test_a_csv_that_a_spreadsheet_saved(tmp_path, text, encoding):
    (tmp_path / "progress.csv").write_bytes(text.encode(encoding))
    assert read_progress(tmp_path).to_numpy().tolist() == [[10000, 1234.5, 0.25], [20000, 2500, 1]]


def test_the_command_keeps_users_text_and_names_mistakes(capsys):
    write_run("a", [0.2, 0.95], exp_name=r"_a|b $\frac$")
    main(["plot", "runs", "--x", "seconds", "--out", "out/curves.png"])
    assert r"_a\|b $\frac$" in capsys.readouterr().out
    assert Path("out/curves.png").stat().st_size > 5000
    with pytest.raises(SystemExit, match="no run folder"):
        main(["plot", "nowhere"])
    write_run("b", [50], seed=2)
    with pytest.raises(SystemExit, match="success_rate from 0 to 1"):
        main(["plot", "runs"])
