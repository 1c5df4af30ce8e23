"""Whole runs: what they learn, what they write, and how they stop and go on."""

import ctypes.util
import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import imageio
import pytest
import torch
from helpers import ENVIRON, TINY, assert_same_weights, command, flags, rows, train, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ddpg_her_bvn
import ddpg_her_bvn_plus
import ddpg_her_mlp
import sac_her_bvn

LEARN = {"total_timesteps": 3000, "num_envs": 10, "learning_starts": 1000, "updates_per_step": 0.5, "batch_size": 64}
LEARN |= {"hidden_dim": 64, "gamma": 0.9, "tau": 0.4, "learning_rate": 1e-3, "eval_every": 10_000, "eval_episodes": 50}


def learned_success(script, folder, **settings):
    # At 3000 steps these two are still climbing, so the CPU's rounding would decide the test.
    steps = 5000 if script in (ddpg_her_bvn_plus, sac_her_bvn) else 3000
    return float(rows(train(script, folder, **LEARN | {"total_timesteps": steps} | settings))[-1]["success_rate"])


def test_learns_to_reach_a_point(script, tmp_path):
    assert learned_success(script, tmp_path) >= 0.5  # chance is 0.03


@pytest.mark.parametrize("name", ["Tiny", "PlusEndsOnSuccess"])
@pytest.mark.parametrize("script", [ddpg_her_bvn, ddpg_her_bvn_plus])
def test_learns_peoples_own_environments(script, tmp_path, name):
    assert learned_success(script, tmp_path, env_id=f"point_envs:{name}-v0") >= 0.7


def test_run_folder(script, tmp_path):
    folder = train(script, None, run_dir=None, exp_name="a/b c", total_timesteps=100)
    assert str(folder).startswith("runs/point_envs_Point-v0__a_b_c__1__")
    settings = json.loads((folder / "args.json").read_text())
    prob = 0.3 if script in (ddpg_her_bvn, ddpg_her_mlp) else 0.2
    assert (settings["script"], settings["random_action_prob"], settings["format"]) == (script.__name__, prob, 1)
    assert settings["versions"]["torch"] == torch.__version__
    assert (folder / "progress.csv").read_text().startswith("step,updates,seconds,success_rate,")
    assert [(row["step"], row["updates"]) for row in rows(folder)] == [("40", "4"), ("80", "12"), ("100", "16")]
    events = EventAccumulator(str(folder)).Reload()
    logged = [event.value for event in events.Scalars("losses/qf1_loss")]
    assert logged == pytest.approx([float(row["qf1_loss"]) for row in rows(folder)])
    assert {"eval/success_rate", "charts/SPS", "charts/episodic_return"} <= set(events.Tags()["scalars"])
    assert weights(folder)["state_normalizer.count"] == 100  # so evaluation fed it nothing


def test_hand_gets_its_own_defaults(script):
    for env_id, is_hand in ("HandReach-v3", True), ("HandManipulateEgg-v1", True), ("mine:Handover-v0", False):
        args = script.resolve(script.Args(env_id=env_id))
        assert (args.total_timesteps > 1_000_000) == is_hand
        assert args.action_l2 == (1 if is_hand or script in (ddpg_her_bvn, ddpg_her_mlp) else 0.1)


@pytest.mark.parametrize("script", [ddpg_her_bvn, ddpg_her_mlp])
@pytest.mark.parametrize("env_id", ["FetchPush-v4", "HandManipulateEgg-v1"])
def test_both_critics_have_the_papers_exploration_and_targets(script, env_id):
    args = script.resolve(script.Args(env_id=env_id))
    assert (args.action_l2, args.exploration_noise, args.random_action_prob) == (1, 0.2, 0.3)  # Plappert et al. (2018)
    assert (args.tau, args.target_every) == (0.05, 40)


@pytest.mark.parametrize("num_envs", [1, 3, 12])
def test_update_ratio_does_not_change_with_num_envs(script, tmp_path, num_envs):
    assert rows(train(script, tmp_path, num_envs=num_envs))[-1]["updates"] == "20"


def test_the_seed_decides_the_run_and_evaluation_does_not(script, tmp_path):
    env = {"env_id": "point_envs:GlobalRng-v0"}
    first = train(script, tmp_path / "first", **env)
    assert_same_weights(first, train(script, tmp_path / "rarely", eval_every=1000, eval_episodes=7, **env))
    with pytest.raises(AssertionError):
        assert_same_weights(first, train(script, tmp_path / "other", seed=2, **env))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_run_is_the_same_on_any_number_of_cores(script, tmp_path, monkeypatch, precision):
    for cores in 1, 2:
        monkeypatch.setattr(script.os, "process_cpu_count", lambda cores=cores: cores)
        train(script, tmp_path / str(cores), precision=precision, updates_per_step=1)
    assert_same_weights(tmp_path / "1", tmp_path / "2")


def test_a_critic_with_dropout_repeats_too(tmp_path):
    class Dropout(ddpg_her_bvn.Critic):
        def forward(self, state, action, goal):
            return super().forward(torch.nn.functional.dropout(state), action, goal)

    assert_same_weights(*(train(ddpg_her_bvn, tmp_path / name, Dropout, updates_per_step=1) for name in "ab"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_learns_on_a_gpu(script, tmp_path, compile):
    assert learned_success(script, tmp_path, cuda=True, compile=compile) >= 0.5


@pytest.mark.parametrize("settings", [{}, {"buffer_size": 33, "env_id": "point_envs:DenseEndsBothWays-v0"}])
def test_resume_is_exact_wherever_the_run_died(script, tmp_path, monkeypatch, settings):
    whole, replace = train(script, tmp_path / "whole", **settings), script.Path.replace
    for writes in 1, 8, 13:  # of four files at the start and at each of three evaluations
        countdown = iter(range(writes, -1, -1))

        def die(path, target, countdown=countdown):
            if not next(countdown):
                raise KeyboardInterrupt
            replace(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(script.Path, "replace", die)
            train(script, tmp_path / "broken", **settings)
        moved = (tmp_path / "broken").rename(tmp_path / f"moved {writes}")
        script.main(script.Args(resume=str(moved)))
        assert_same_weights(whole, moved)
        assert rows(moved) == rows(whole)


def test_resume_extends_a_run(script, tmp_path):
    short, long = train(script, tmp_path / "short", total_timesteps=80), train(script, tmp_path / "long")
    script.main(script.Args(resume=str(short), total_timesteps=120))
    assert_same_weights(short, long)
    assert rows(short) == rows(long)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resume_after_a_signal(tmp_path, how):
    script, folder, settings = sac_her_bvn, tmp_path / "stopped", {"total_timesteps": 800}
    words = command(script, **TINY | settings, run_dir=folder)
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits ignoring it
    with subprocess.Popen(words, env=ENVIRON, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        while not ((folder / "progress.csv").exists() and rows(folder)):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode != 0
    assert len(rows(folder)) < 20
    script.main(script.Args(resume=str(folder)))
    assert_same_weights(folder, whole := train(script, tmp_path / "whole", **settings))
    assert rows(folder) == rows(whole)


@pytest.mark.parametrize("option", ["freeze_f", "reset_f", None])
def test_transfer(script, tmp_path, option):
    source = train(script, tmp_path / "source", her_ratio=0)
    settings = {"init_from": str(source), "seed": 2} | ({option: True} if option else {})
    if option and script.__name__.endswith("mlp"):
        with pytest.raises(SystemExit, match="need a critic with an f"):
            train(script, tmp_path / "tuned", **settings)
        return

    def changed(folder):
        old, new = weights(source), weights(folder)
        return {name for name in old if "normalizer" not in name and not old[name].equal(new[name])}

    f = {name for name in weights(source) if ".f." in name}
    tuned = train(script, tmp_path / "tuned", total_timesteps=20, **settings)  # too short for an update
    assert changed(tuned) == (f if option == "reset_f" else set())
    script.main(script.Args(resume=str(tuned), total_timesteps=120))
    assert_same_weights(tuned, train(script, tmp_path / "at once", **settings))
    learners = {name for name in weights(source) if "normalizer" not in name}
    assert changed(tuned) == (
        learners - {name for name in f if "target" not in name} if option == "freeze_f" else learners
    )


def test_video_leaves_training_as_it_was(script, tmp_path):
    filmed = train(script, tmp_path / "filmed", capture_video=True, eval_every=1000)
    assert_same_weights(filmed, train(script, tmp_path / "plain"))
    assert len(imageio.mimread(filmed / "video-120.mp4")) == 11


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1")
def test_a_lone_copy_films_a_robot_without_a_display_and_tracks_offline(tmp_path):
    shutil.copy(ddpg_her_bvn.__file__, "fork.py")
    settings = TINY | {"env_id": "FetchReach-v4", "total_timesteps": 50, "run_dir": "run"}
    environ = {name: value for name, value in ENVIRON.items() if name not in ("DISPLAY", "MUJOCO_GL", "PYTHONPATH")}
    words = [sys.executable, "fork.py", *flags(**settings, capture_video=True, track=True)]
    result = subprocess.run(words, env=environ | {"WANDB_MODE": "offline"}, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    frames = imageio.mimread("run/video-100.mp4")
    assert len(frames) == 51 and frames[0].std() > 10
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/success_rate" in log.read_bytes()
