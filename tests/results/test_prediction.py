import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import zoo
from tests.problems import animals, brief, curved, fit, line
from zoo.predictive import posterior


@pytest.fixture(scope="module")
def regression():
    return brief(zoo.BNN(hidden=(8,)), "dropout", *curved(), members=2, steps=90, lr=0.05)


@pytest.fixture(scope="module")
def classifier():
    return brief(zoo.BNN(hidden=(8,)), "mean-field", animals(), target="kind", steps=150, lr=0.05)


@pytest.mark.slow
def test_every_summary_is_of_one_distribution_in_the_user_s_units(regression):
    row = curved(1, seed=3)[0]
    prediction, grid = regression.predict(row), np.linspace(0, 220, 4001)
    density = np.exp(regression.predict(row.repeat(len(grid), 0)).log_prob(grid))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)
    assert integrate.trapezoid(grid * density, grid) == pytest.approx(prediction.mean[0], rel=1e-4)
    variance = integrate.trapezoid((grid - prediction.mean) ** 2 * density, grid)
    assert variance == pytest.approx(prediction.std[0] ** 2, rel=1e-3)
    ends = np.concatenate(prediction.interval(0.8))
    np.testing.assert_allclose(np.interp(ends, grid, cdf), [0.1, 0.9], atol=1e-3)
    np.testing.assert_allclose(prediction.functions.std(0), prediction.epistemic_std, rtol=1e-3)
    assert prediction.sample(20_000, seed=0).std() == pytest.approx(prediction.std[0], rel=0.03)
    crps = integrate.trapezoid((cdf - (grid >= 110)) ** 2, grid)
    assert regression.evaluate(row, [110.0])["crps"] == pytest.approx(crps, rel=0.01)


def test_a_row_s_answer_depends_on_neither_the_other_rows_nor_the_chunks(regression, monkeypatch):
    x = curved(50, seed=2)[0]
    whole = regression.predict(x).functions
    np.testing.assert_allclose(regression.predict(x[7:9]).functions, whole[:, 7:9], rtol=1e-5)
    monkeypatch.setattr(posterior, "_OUTPUTS", 3000)
    np.testing.assert_allclose(regression.predict(x).functions, whole, rtol=1e-5)
    monkeypatch.setattr(posterior, "_WEIGHTS", 500)
    twice = regression.predict(np.concatenate([x, x])).functions
    np.testing.assert_allclose(twice[:, :50], twice[:, 50:], rtol=1e-5)


def test_estimates_repeat_and_samples_do_not(regression):
    x = curved(5)[0]
    prediction = regression.predict(x, draws=7)
    assert prediction.functions.shape == (7, 5)
    assert (prediction.mean == regression.predict(x, draws=7).mean).all()
    assert (prediction.sample(3) != prediction.sample(3)).all()
    assert (prediction.sample(3, seed=1) == prediction.sample(3, seed=1)).all()


def test_mean_weights_make_ordinary_dropout_s_single_pass():
    x, y = curved()
    result = brief(zoo.BNN(hidden=(8,), noise="shared"), "dropout", x, y, standardize=False)
    w = {name: value.numpy() for name, value in result.guide.median().items()}
    hidden = np.maximum(x @ w["layer0.weight"].T + w["layer0.bias"], 0) * (1 - result.settings["p"])
    prediction = result.predict(x, weights="mean")
    np.testing.assert_allclose(
        prediction.mean, hidden @ w["layer1.weight"][0] + w["layer1.bias"], atol=1e-5
    )
    assert not prediction.epistemic_std.any()


def test_every_form_of_one_outcome_gives_the_same_fit():
    x, y = line(40)
    forms = [y, y[:, None], pd.Series(y), pd.DataFrame({"v": y})]
    first, *others = (brief(zoo.BNN(), "map", x, form, steps=5).predict(x).mean for form in forms)
    assert first.shape == (40,)
    assert all((other == first).all() for other in others)


@pytest.mark.slow
def test_classes_come_back_as_labels(classifier):
    table = animals(seed=1).set_axis(range(1000, 1300))
    prediction, scores = classifier.predict(table), classifier.evaluate(table)
    assert list(prediction.classes) == ["large", "small"]
    assert scores["accuracy"] == (prediction.labels == table["kind"]).mean() > 0.9
    truth = prediction.probs[np.arange(300), (table["kind"] == "small").astype(int)]
    np.testing.assert_allclose(prediction.log_prob(table["kind"]), np.log(truth), atol=1e-4)
    assert scores["log_likelihood"] == pytest.approx(np.log(truth).mean(), abs=1e-4)
    frame = prediction.to_frame()
    assert list(frame) == ["label", "p(large)", "p(small)", "entropy", "mutual_information"]
    assert frame.index.equals(table.index)
    assert set(prediction.sample(5).flat) == {"large", "small"}
    with pytest.raises(AttributeError, match="predicts classes"):
        _ = prediction.mean


def test_the_most_informative_rows_lie_at_the_boundary(classifier):
    table = animals(seed=1)
    prediction = classifier.predict(table)
    assert (prediction.mutual_information <= prediction.entropy).all()
    chosen = prediction.most_informative(10)
    assert (
        prediction.mutual_information[chosen].min() == np.sort(prediction.mutual_information)[-10]
    )
    assert (table["length"].iloc[chosen] - 8).abs().mean() < 0.4 * (
        table["length"] - 8
    ).abs().mean()


@pytest.mark.slow
def test_several_outcomes_of_both_kinds_with_gaps():
    table = animals()
    table.loc[:20, "width"] = np.nan
    result = fit(zoo.BNN(), "auto", table, target=["width", "kind", "legs"], steps=300, members=1)
    new = animals(seed=1)
    prediction = result.predict(new)
    assert prediction.mean.shape == (300, 2) and prediction.log_prob(new).shape == (300,)
    assert np.abs(prediction.mean - new[["width", "legs"]]).to_numpy().mean() < 0.7
    assert (prediction.to_frame()["kind_label"] == new["kind"]).mean() > 0.9
    drawn = result.generate(200, given={"length": 11.5}, seed=0)
    assert (drawn["kind"] == "large").mean() > 0.9 and drawn["legs"].dtype.kind == "i"


def test_a_row_without_an_outcome_is_left_out_and_counted():
    x, y = line(40)
    x[:2], y[0] = np.nan, np.nan
    with pytest.warns(zoo.Notice, match="1 of 40 rows"):
        result = brief(zoo.BNN(), "mean-field", x, y)
    assert np.isfinite(result.history["loss"]).all() and np.isfinite(result.predict(x).std).all()


def test_a_large_offset_keeps_its_precision():
    x, y = line()
    # On all rows the bias starts at its optimum, where Adam would step along rounding errors.
    fits = (brief(zoo.BNN(hidden=()), "map", x, y + c, batch_size=128) for c in (0, 1e9))
    small, large = (own.predict(x) for own in fits)
    np.testing.assert_allclose(large.mean - 1e9, small.mean, atol=1e-4)


@pytest.mark.slow
def test_the_export_has_a_score_per_row_and_loo_applies_only_to_a_true_posterior():
    from zoo.diagnostics.arviz import _arviz

    x, y = line(20)
    result = fit(zoo.BNN(hidden=()), "mean-field", x, 50 * y, steps=1500, lr=0.03)
    exported = result.to_arviz()
    scores = exported.log_likelihood["y"]
    assert scores.dims == ("chain", "draw", "row") and scores.shape[2] == 20
    by_row = np.log(np.exp(scores.values[0]).mean(0))
    np.testing.assert_allclose(by_row, result.predict(x, draws=400).log_prob(50 * y), atol=1e-4)
    np.testing.assert_allclose(exported.observed_data["y"], 50 * y, atol=1e-3)
    assert (exported.posterior_predictive["y"] != exported.observed_data["y"]).all()
    loo = _arviz().loo(exported)
    elpd = loo.elpd_loo if _arviz().__version__.startswith("0.") else loo.elpd
    assert result.diagnose()["loo"].value == pytest.approx(elpd, abs=1)
    tempered = brief(zoo.BNN(hidden=()), "mean-field", x, y, kl_weight=0.1).diagnose()
    assert tempered["loo"].passed is None and tempered["convergence"].passed is False
