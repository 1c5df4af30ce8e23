"""A mistake ends with a short message that names it, and nothing is lost."""

import re
import subprocess

import pytest
import torch
import tyro
from helpers import ENVIRON, command, rows, train, weights

import ddpg_her_bvn
import ddpg_her_mlp
import td3_her_bvn


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "FetchPush-v1"}, "FetchPush-v4"),
        ({"env_id": "FetchPickAndPlace-v3"}, "FetchPickAndPlace-v4"),
        ({"env_id": "HandManipulateEgg-v0"}, "HandManipulateEgg-v1"),
        ({"env_id": "FetchPsuh-v4"}, "FetchPush-v4"),
        ({"env_id": "fetchslide"}, "FetchSlide-v4"),
        ({"env_id": "point_envs:Piont-v0"}, "point_envs:Point-v0"),
        ({"env_id": "nowhere:Point-v0"}, "No module named 'nowhere'"),
        ({"env_id": "Pendulum-v1"}, "no goal environment"),
        ({"env_id": "point_envs:ReadsInfo-v0"}, "reads `info`"),
        ({"gamma": 1.0}, "--gamma"),
        ({"gamma": 2}, "--gamma"),
        ({"her_ratio": 80}, "--her-ratio"),
        ({"tau": 0}, "--tau"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"batch_size": 0}, "--batch-size"),
        ({"hidden_dim": 10**6}, "(0, 4096]"),
        ({"seed": -1}, "--seed"),
        ({"buffer_size": 19}, "at least 20 steps"),
        ({"freeze_f": True}, "--init-from"),
        ({"resume": "nowhere"}, "missing or damaged"),
        ({"init_from": "nowhere"}, "missing or damaged"),
    ],
)
def test_refused_before_any_folder_is_made(script, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=re.escape(message)) as error:
        train(script, tmp_path / "run", **settings)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_the_message_is_all_that_the_command_prints():
    result = subprocess.run(command(ddpg_her_bvn, env_id="FetchPush-v1"), env=ENVIRON, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: FetchPush-v1 is unknown or out of date. Did you mean FetchPush-v4?\n"


def test_an_old_run_is_never_overwritten_or_changed(script, tmp_path):
    before = {path: path.read_bytes() for path in train(script, tmp_path).iterdir()}
    with pytest.raises(SystemExit, match="already holds a run"):
        train(script, tmp_path)
    with pytest.raises(SystemExit, match="--resume keeps --batch-size 16"):
        script.main(script.Args(resume=str(tmp_path), batch_size=32))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("words", [["--action-l2", "1"], ["--action_l2=1.0"]])
def test_resuming_refuses_a_flag_typed_at_its_default(tmp_path, words):
    train(ddpg_her_bvn, tmp_path, action_l2=0.1)
    line = [*command(ddpg_her_bvn, resume=tmp_path), *words]
    result = subprocess.run(line, env=ENVIRON, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--resume keeps --action-l2 0.1" in result.stderr


@pytest.mark.parametrize(
    ("words", "tracked", "filmed"),
    [([], True, True), (["--no-track"], False, True), (["--no-capture-video", "--precision", "auto"], True, False)],
)
def test_resuming_can_switch_tracking_and_filming_off(script, monkeypatch, words, tracked, filmed):
    saved = vars(script.resolve(script.Args(track=True, capture_video=True)))
    monkeypatch.setattr("sys.argv", ["script.py", "--resume", "run", *words])
    args = script.resolve(tyro.cli(script.Args), saved=saved)
    assert (args.track, args.capture_video) == (tracked, filmed)


class Payload:
    def __reduce__(self):
        return open, ("opened", "w")


@pytest.mark.parametrize("damage", ["cut", "flip", "foreign", "code"])
def test_damaged_checkpoint(script, tmp_path, damage):
    path = train(script, tmp_path) / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data[:1000] if damage == "cut" else data)
    if damage in ("foreign", "code"):
        torch.save({"format": 1, "args": Payload()} if damage == "code" else {"weight": torch.ones(1)}, path)
    with pytest.raises(SystemExit, match="missing or damaged"):
        script.main(script.Args(resume=str(tmp_path)))
    assert not (tmp_path / "opened").exists()


def test_a_model_of_another_kind(tmp_path):
    source = str(train(ddpg_her_bvn, tmp_path / "source"))
    for script, settings, message in [
        (ddpg_her_bvn, {"init_from": source, "latent_dim": 4}, "another shape"),
        (ddpg_her_bvn, {"init_from": source, "env_id": "FetchReach-v4"}, "another shape"),
        (ddpg_her_mlp, {"init_from": source}, "from ddpg_her_bvn.py"),
        (td3_her_bvn, {"resume": source}, "script named in its args.json"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(script, tmp_path / "new", **settings)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "point_envs:Nan-v0", "eval_episodes": 1}, "the environment gave a non-finite"),
        ({"learning_rate": 1e9, "learning_starts": 40}, "the loss is not finite"),
    ],
)
def test_non_finite_values_stop_the_run_and_the_last_checkpoint_stays(script, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        train(script, tmp_path, **settings)
    assert [row["step"] for row in rows(tmp_path)] == ["40"]
    assert script.load(tmp_path / "checkpoint.pt")["rows"][-1]["step"] == 40
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())
