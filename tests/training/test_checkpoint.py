"""A fit that is stopped at any moment loses nothing."""

import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

import zoo
from tests.problems import animals, brief, curved, fit
from tests.results.make_fixtures import answers, small
from zoo.data.rows import Loader
from zoo.inference import checkpoint
from zoo.inference.loop import TrainingLoop
from zoo.inference.pipeline import Options
from zoo.models import RECIPES, LatentRecipe

X, Y = curved(150)
SMALL = zoo.BNN(hidden=(4,), likelihood="normal")


def assert_same(ours, theirs):
    assert ours.settings == theirs.settings
    assert ours.diagnose().checks == theirs.diagnose().checks
    np.testing.assert_array_equal(ours.history["loss"], theirs.history["loss"])
    assert ours.predict(X).to_frame().equals(theirs.predict(X).to_frame())


@pytest.fixture
def short_cycles(monkeypatch):
    usual = Options.schedule
    monkeypatch.setattr(
        Options, "schedule", lambda *given: replace(usual(*given), cycles=(120, 120, 240))
    )


@pytest.fixture
def saves(monkeypatch):
    """The bytes of the checkpoint after every block, by step."""
    kept, pack = {}, checkpoint.Checkpoint._pack
    monkeypatch.setattr(checkpoint, "LEAST_WAIT", 0)
    monkeypatch.setattr(checkpoint, "_WAITS", 0)
    monkeypatch.setattr(
        checkpoint.Checkpoint,
        "_pack",
        lambda self, mark, progress: kept.setdefault(mark.steps, pack(self, mark, progress)),
    )
    return kept


def count_steps(monkeypatch):
    taken, block = [], TrainingLoop._block
    monkeypatch.setattr(
        TrainingLoop, "_block", lambda run, r: taken.append(len(r)) or block(run, r)
    )
    return taken


def interrupt(monkeypatch, step):
    """Press Ctrl-C inside the block that holds this step."""
    block = TrainingLoop._block

    def interrupted(run, rates):
        result = block(run, rates)
        if run.steps < step <= run.steps + len(rates):
            monkeypatch.setattr(TrainingLoop, "_block", block)
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(TrainingLoop, "_block", interrupted)


@pytest.mark.slow
def test_every_block_resumes_to_the_same_fit(short_cycles, saves, tmp_path, monkeypatch):
    path, options = tmp_path / "run", {"members": 1, "batch_size": 32}
    whole = fit(SMALL, "dropout", X, Y, checkpoint=path, **options)
    total, marks = whole.settings["steps"], dict(saves)
    assert len(marks) > 5 and max(marks) == total
    taken = count_steps(monkeypatch)
    for steps in list(marks)[-2::-1]:
        path.write_bytes(marks[steps])
        taken.clear()
        assert_same(fit(SMALL, "dropout", X, Y, checkpoint=path, **options), whole)
        assert sum(taken) == total - steps


@pytest.mark.slow
def test_a_run_in_time_order_resumes_to_the_same_fit(saves, tmp_path):
    options = {"checkpoint": tmp_path / "run", "time": 0, "steps": 40, "members": 2}
    whole = fit(zoo.BNN(), "auto", X, Y, **options)
    marks = list(saves.values())
    for mark in (marks[1], *marks[-3:]):
        options["checkpoint"].write_bytes(mark)
        assert_same(fit(zoo.BNN(), "auto", X, Y, **options), whole)


def test_a_checkpoint_changes_nothing_and_a_finished_one_trains_no_more(tmp_path, monkeypatch):
    plain = brief(SMALL, "auto", X, Y)
    assert_same(brief(SMALL, "auto", X, Y, checkpoint=tmp_path / "run"), plain)
    taken = count_steps(monkeypatch)
    assert_same(brief(SMALL, "auto", X, Y, checkpoint=tmp_path / "run"), plain)
    assert not taken


def test_an_unseeded_network_resumes_but_another_pretrained_one_does_not(tmp_path):
    def call(name, **options):
        recipe = zoo.BNN(network=torch.nn.Linear(2, 1), **options)
        return brief(recipe, "auto", X, Y, steps=3, checkpoint=tmp_path / name)

    assert_same(call("fresh"), call("fresh"))
    call("trained", pretrained=True)
    with pytest.raises(zoo.DataError, match="differs in its network"):
        call("trained", pretrained=True)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"y": np.r_[Y[1], Y[0], Y[2:]]}, "data"),
        ({"y": 2 * Y}, "data"),
        ({"seed": 1}, "seed"),
        ({"lr": 0.02}, "lr"),
        ({"guide": "map"}, "guide"),
        ({"model": replace(SMALL, prior="laplace")}, "prior"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path, change, named):
    path = tmp_path / "run"
    call = {"model": SMALL, "guide": "auto", "data": X, "y": Y, "steps": 2, "checkpoint": path}
    brief(**call)
    before = path.read_bytes()
    with pytest.raises(zoo.DataError, match=f"differs in its .*{named}"):
        brief(**call | change)
    assert path.read_bytes() == before


def test_a_path_that_is_no_checkpoint_is_refused_before_training(tmp_path, monkeypatch):
    brief(SMALL, "auto", X, Y, steps=2).save(tmp_path / "fit")
    (tmp_path / "notes").write_text("mine")
    taken = count_steps(monkeypatch)
    for name, message in (
        ("fit", "not a checkp"),
        ("notes", "not a checkp"),
        ("a/b", "Cannot write"),
    ):
        with pytest.raises(zoo.DataError, match=message):
            brief(SMALL, "auto", X, Y, checkpoint=tmp_path / name)
    assert not taken and (tmp_path / "notes").read_text() == "mine"


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint_and_the_training(saves, tmp_path, monkeypatch):
    path, write = tmp_path / "run", Path.write_bytes

    def fill_the_disk(scratch, content):
        write(scratch, content[: 10 if path.exists() else None])
        if path.exists():
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.warns(zoo.Notice, match="No space") as said:
        result = brief(SMALL, "map", X, Y, steps=300, checkpoint=path)
    assert len(said) == 1 and result.settings["steps"] == 300
    assert path.read_bytes() == saves[100] and list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [110, pytest.param(380, marks=pytest.mark.slow), 990]
)  # the first cycle, the second, the refit
def test_ctrl_c_keeps_a_usable_fit_and_the_checkpoint_goes_on(tmp_path, monkeypatch, step):
    options = {"steps": 1000, "members": 1, "lr": 0.03, "checkpoint": tmp_path / "run"}
    interrupt(monkeypatch, step)
    with pytest.warns(zoo.Notice, match="interrupted"):
        early = fit(SMALL, "auto", X, Y, **options)
    assert early.settings["interrupted"] and step - 100 <= early.settings["steps"] < step
    assert not early.diagnose().ok
    assert early.evaluate(*curved(seed=1))["rmse"] < 0.6 * Y.std()
    if step == 380:
        whole = fit(SMALL, "auto", X, Y, **options | {"checkpoint": None})
        assert_same(fit(SMALL, "auto", X, Y, **options), whole)


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in RECIPES if name != "bnn"])
def test_every_other_model_is_kept_and_resumes(tmp_path, monkeypatch, model):
    monkeypatch.setattr("zoo.inference.loop.BLOCK", 4)
    recipe, rows = small(model), animals(120)
    options = {
        "steps": 16,
        "validation": 0.2,
        "target": None if isinstance(recipe, LatentRecipe) else "length",
    }
    whole = answers(brief(recipe, "auto", rows, **options), rows[:8])
    for step in (6, 14):
        interrupt(monkeypatch, step)
        with pytest.warns(zoo.Notice, match="interrupted"):
            early = brief(recipe, "auto", rows, checkpoint=tmp_path / "run", **options)
        assert np.isfinite(early.evaluate(rows[:8])["log_likelihood"])
    resumed = brief(recipe, "auto", rows, checkpoint=tmp_path / "run", **options)
    assert answers(resumed, rows[:8]) == whole


def once(work):
    """The function, which Ctrl-C cuts short at the end of its first call."""
    calls = []

    def interrupted(*given):
        calls.append(found := work(*given))
        if len(calls) == 1:
            raise KeyboardInterrupt
        return found

    return interrupted


@pytest.mark.parametrize(
    "during",
    ["inference.minibatch.add_curvature", "inference.minibatch.pool", "models.Recipe.result"],
)
def test_ctrl_c_after_the_last_step_keeps_the_fit(monkeypatch, during):
    call = SMALL, "laplace-approximation", X, Y
    options = {"steps": 5, "group": np.arange(len(X)) % 5}
    monkeypatch.setattr("zoo.inference.laplace._SCORES", 300)
    target = f"zoo.{during}"
    monkeypatch.setattr(target, once(resolve_name(target)))
    with pytest.warns(zoo.Notice, match="interrupted"):
        result = brief(*call, **options)
    assert result.settings["interrupted"] and result.settings["steps"] == 5
    assert (result.predict(X, group=options["group"]).epistemic_std > 0).all()


def test_ctrl_c_within_a_block_keeps_its_steps(monkeypatch):
    take = Loader.take

    def three_batches(loader, steps):
        yield from islice(take(loader, steps), 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Loader, "take", three_batches)
    with pytest.warns(zoo.Notice, match="interrupted after 3 steps"):
        result = brief(SMALL, "map", X, Y, steps=50, validation=0.2)
    assert len(result.history["loss"]) == 3 and np.isfinite(result.predict(X).mean).all()


def test_ctrl_c_before_any_progress_is_raised(monkeypatch):
    interrupt(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        brief(SMALL, "auto", X, Y)


def test_a_block_that_is_not_finite_is_retried_at_half_the_rate(monkeypatch):
    block, rates = TrainingLoop._block, []

    def once_unsound(run, own):
        rates.append(own)
        state, reports = block(run, own)
        return state, reports * (torch.nan if len(rates) == 1 else 1)

    monkeypatch.setattr(TrainingLoop, "_block", once_unsound)
    with pytest.warns(zoo.Notice, match="stepped back"):
        result = brief(SMALL, "map", X, Y, steps=5, lr=0.02)
    assert torch.equal(rates[1], rates[0] / 2) and result.settings["lr"] == 0.01
    assert np.isfinite(result.history["loss"]).all()


@pytest.mark.slow
def test_the_command_resumes_after_it_is_killed(tmp_path):
    np.save(tmp_path / "rows.npy", np.c_[X, Y])
    line = (
        "fit rows.npy --target x2 --hidden 4 --steps 2500 --no-compile -q --checkpoint run -o fit"
    )
    command = [sys.executable, "-m", "zoo", *line.split(), "--likelihood=normal", "--members=1"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while not (tmp_path / "run").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "fit").exists()
    subprocess.run(command, cwd=tmp_path, check=True)
    whole = fit(SMALL, "auto", tmp_path / "rows.npy", target="x2", steps=2500, members=1)
    assert_same(zoo.load(tmp_path / "fit"), whole)
