import gc
import os

import pyro
import pytest
import torch


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that the libraries imported.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ZOO_CACHE"] = str(tmp_path_factory.mktemp("compiled"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
