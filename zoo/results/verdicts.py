"""Handing a fit's predictions to the checks."""

from dataclasses import replace

import numpy as np

from zoo.diagnostics import Check, checks
from zoo.inference.held_out import Evidence, spread_out
from zoo.inference.posterior import Posterior
from zoo.results.record import Record
from zoo.results.units import log_jacobian


def convergence(loss: np.ndarray, last_gain: tuple[float, float] | None, columns: int) -> Check:
    """A gain is judged per modelled column, so that one limit serves a number and an image."""
    if last_gain is None:
        return checks.convergence(loss)
    gain, error = last_gain
    return checks.stopped_improving(gain / columns, error / columns, len(loss))


def judge(evidence: Evidence | None) -> list[Check]:
    """The checks that need unseen rows. With several outcomes, the worst verdict stands."""
    if evidence is None:
        why = "No rows were held out. Pass rows that the fit has not seen to diagnose()."
        return [checks.skipped("calibration", why)]
    if evidence.densities is not None:
        no_inputs = checks.skipped("calibration", "The fit has no outcome to give intervals for.")
        return [no_inputs, checks.generalisation(*evidence.densities)]
    verdicts = [] if evidence.pit is None else [checks.interval_calibration(evidence.pit)]
    for column, probs in evidence.probs.items():
        codes = evidence.y[:, column]
        known = ~np.isnan(codes)
        check = checks.class_calibration(probs[known], codes[known].astype(int))
        prefix = f"Outcome {column + 1}: " if evidence.y.shape[1] > 1 else ""
        verdicts.append(replace(check, message=prefix + check.message))
    return [min(verdicts, key=lambda check: {False: 0, True: 1, None: 2}[check.passed])]


def leave_one_out(record: Record) -> Check:
    """PSIS-LOO, which is silently wrong unless the draws approximate the untempered posterior."""
    settings, first = record.settings, record.members[0]
    obstacles = {
        "the model has a latent for each row": first.model.latent,
        "the guide has no density": first.is_point or "p" in first.dials(),
        "kl_weight is not 1": settings["kl_weight"] != 1,
        "several members are mixed": len(record.members) > 1,
        "the noise was recalibrated": settings["recalibrated"],
        "the fit was saved without its training data": record.data is None,
    }
    for why, applies in obstacles.items():
        if applies:
            return checks.skipped("loo", f"Does not apply: {why}.")
    assert record.data is not None
    x, y = spread_out(*record.data)
    posterior = Posterior(record.members, 1000 if first.model.network.vectorised else 200)
    on_device = y.to(posterior.device)
    scores = posterior.over_rows(lambda m, rows: m.log_likelihood(on_device[rows]), x, axis=1)
    return checks.loo(scores.cpu().numpy() + log_jacobian(posterior.layout, y))
