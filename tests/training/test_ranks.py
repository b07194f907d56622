"""Two gloo ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.problems import curved
from tests.training.two_ranks import gradient
from zoo.runtime.ranks import Ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    x, y = curved(3001)
    frame = pd.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "y": y}).sort_values("y")
    frame.to_parquet(folder / "rows.parquet", row_group_size=700, index=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    subprocess.run(
        [sys.executable, "-m", *launch.split(), "-m", "tests.training.two_ranks", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        check=True,
    )
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
def test_unequal_shares_give_the_gradient_and_loss_of_one_process(found):
    expected = gradient(Ranks(), "eager", False)
    for rank in found:
        np.testing.assert_allclose(rank["gradients"], [expected] * 3, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_ranks_learn_one_fit_from_their_halves_of_a_sorted_file(found, folder):
    assert found[0]["whole"] == found[1]["whole"]
    assert [path.name for path in folder.glob("fit*")] == ["fit0"]
    x, y = curved(500, seed=1)
    assert zoo.load(folder / "fit0").evaluate(x, y)["rmse"] < 0.25 * y.std()


@pytest.mark.slow
def test_ctrl_c_on_one_rank_stops_both_and_they_resume_exactly(found):
    for rank in found:
        assert rank["stopped at"] == 200 and rank["resumed"] == rank["whole"]


@pytest.mark.slow
def test_ranks_that_are_given_different_data_are_refused(found):
    assert all("differ in their data" in rank["refusal"] for rank in found)


def test_shares_cover_everything_once():
    shares = [range(10)[Ranks(rank, 4).share(10)] for rank in range(4)]
    assert [row for share in shares for row in share] == list(range(10))
