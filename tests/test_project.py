"""What is stated in two places agrees."""

import re
import tomllib

import pytest
from helpers import ROOT, SCRIPTS

from bvn_lab import runs
from tools import sync


def read(name):
    return (ROOT / name).read_text("utf-8")


def test_the_copies_are_in_sync():
    sync.main()
    assert {path.stem for path in ROOT.glob("*_her_*.py")} == set(SCRIPTS) == set(runs.SCRIPTS)
    assert {path.name for path in ROOT.glob("*.py")} == {sync.SOURCE, *sync.OWN}


def test_sync_keeps_a_copys_own_parts_and_rewrites_the_rest():
    source = "import new\n\n\nclass A:\n    x = 1\n    'about x'\n\n    # why\n    def f(self): ...\n    z = 3\n"
    copy = "import old\n\n\nclass A:\n    x = 0\n    y = 2\n    'about y'\n\n    def f(self): pass\n    z = 4\n"
    assert sync.synced(source, copy, [r"A\.y", r"A\.z"]) == (
        "import new\n\n\nclass A:\n    x = 1\n    'about x'\n    y = 2\n    'about y'\n\n"
        "    # why\n    def f(self): ...\n    z = 4\n"
    )


@pytest.mark.parametrize("name", ["ddpg_her_bvn.py", "toy_umaze.py"])
def test_a_script_declares_the_projects_own_bounds(name):
    block = re.match(r"# /// script\n(.*?)# ///", read(name), re.S)[1]
    declared, project = tomllib.loads(re.sub(r"(?m)^# ?", "", block)), tomllib.loads(read("pyproject.toml"))["project"]
    assert set(declared["dependencies"]) <= set(project["dependencies"])
    assert declared["requires-python"] == project["requires-python"] == f">={read('.python-version').strip()}"


def test_requirements_pin_the_lower_bounds():
    project = tomllib.loads(read("pyproject.toml"))
    bounds = project["project"]["dependencies"] + project["dependency-groups"]["dev"]
    pins = [line for line in read("requirements.txt").splitlines() if line and not line.startswith("#")]
    assert sorted(pins) == sorted(bound.replace(">=", "==") for bound in bounds)
