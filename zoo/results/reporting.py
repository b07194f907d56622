"""What goes on a fit's page."""

from pathlib import Path
from typing import Any

from zoo.data import Table
from zoo.diagnostics import Diagnosis, page, plots, traces
from zoo.io.record import Record
from zoo.predictive.held_out import predicts
from zoo.results.approximation import chain_draws
from zoo.results.diagnosing import pit_counts


def write(path: Path, fit: Any, record: Record, diagnosis: Diagnosis, data: Any, y: Any) -> None:
    """`data` is None, or rows that the fit can score."""
    layout, figures, tables = record.spec.layout, {}, {}
    counts, which = record.summary.get("pit_counts"), "held-out outcomes"
    if data is not None:
        tables["Scores on the rows given"] = fit.evaluate(data, y)
        figures["The fit on the rows given"] = fit.plot(data, y)
        if counts is not None or (predicts(layout) and not all(layout.classes)):
            counts, which = pit_counts(fit._held_out(data, y)), "the outcomes given"
    elif record.data is not None:
        figures["The fit on its training rows, which flatter it"] = fit.plot()
    elif layout.inputs is None:
        figures["Samples"] = fit.plot()
    if counts is not None:
        figures[f"Where {which} fell in their predictions"] = traces.pit(counts, not layout.lengths)
    if chain_draws(record.members):
        figures["The chains"] = traces.chains(fit.history["loss"].reshape(len(record.members), -1))
    else:
        figures["Training"] = plots.loss(fit.history["loss"])
    tables["Settings"] = {name: value for name, value in fit.settings.items() if value is not None}
    modelled = "Modelled columns" if layout.inputs is None else "Outcomes"
    for title, codec in ((modelled, record.schema.outcomes), ("Inputs", record.schema.inputs)):
        if isinstance(codec, Table):
            tables[title] = {column.name: column.classes or column.kind for column in codec.columns}
    model = type(record.spec.recipe).__name__
    title = f"{model} with {fit.settings['guide']}, fitted to {layout.rows:,} rows"
    page.write(path, title, diagnosis, figures, tables)
