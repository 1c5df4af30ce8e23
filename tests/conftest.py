import importlib

import hypothesis
import pytest
import torch
from helpers import SCRIPTS

hypothesis.settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(params=SCRIPTS, scope="session")
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
