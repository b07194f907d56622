"""Matching a recipe to the user's data: each column's likelihood, and the rows as tensors."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from zoo.contracts import Batch, Layout
from zoo.data import Images, Schema, Table, prepare
from zoo.data.arrays import Arrays
from zoo.data.reading.files import several
from zoo.data.reading.sources import is_numeric, native
from zoo.data.streaming.scratch import ScratchFile
from zoo.errors import DataError, notify
from zoo.models.adopted import outputs_of
from zoo.models.families import CLASSES, family_of
from zoo.models.families.knots import has_heaps
from zoo.models.families.warping import looks_normal
from zoo.models.networks import continuous_columns
from zoo.models.recipe import Recipe, check_support
from zoo.preparation.encoding import encode, scales, tamed
from zoo.preparation.pilot import choose_likelihood


class TrainingData(NamedTuple):
    """With a scratch file, `rows` is a random sample, and the file has the rest."""

    schema: Schema
    layout: Layout
    rows: Batch
    scratch: ScratchFile | None = None
    hashes: tuple[str, ...] = ()
    """Of each rank's scratch file."""

    def can_hold_out(self, wanted: int, asked: bool) -> int:
        """Held-out rows come from the sample, which must keep some training rows too."""
        most = 3 * len(self.rows) // 4
        if asked and wanted > most:
            notify(f"A stream of this width holds out at most {most:,} rows, not {wanted:,}.")
        return min(wanted, most)


def describe(recipe: Recipe, data: Any, y: Any, **reading: Any) -> TrainingData:
    classes = None if recipe.likelihood == "auto" else recipe.likelihood in CLASSES
    network = recipe.own_network
    if recipe.keeps_units:
        reading["standardize"] = False  # its weights already expect the user's units
    if network is not None and y is not None and is_numeric(array := native(data)):
        schema, inputs, outcomes = _for_network(recipe, network, array, y, classes, reading)
    else:
        schema, inputs, outcomes = prepare(
            data, y, latent=recipe.is_latent, classes=classes, **reading
        )
    rows = encode(schema, inputs, outcomes)
    x, values, codec = rows.x, rows.y, schema.outcomes
    if isinstance(codec, Images):
        if schema.inputs is not None and not recipe.is_latent:
            raise DataError("y holds images. Give one value or one row of values for each input.")
        families, counts = (_pixel_family(recipe, codec),) * values.shape[1], [0] * values.shape[1]
    else:
        families, codec = _column_families(recipe, codec, outcomes, x, reading["standardize"])
        schema, counts = replace(schema, outcomes=codec), [len(c.classes) for c in codec.columns]
        values = tamed(codec, torch.as_tensor(codec.encode(outcomes)))
    layout = Layout(
        rows=len(x),
        inputs=None if schema.inputs is None else tuple(x.shape[1:]),
        families=families,
        classes=tuple(counts),
        units=tuple(scales(codec).tolist()),
        image=codec.shape if isinstance(codec, Images) else None,
        gaps=bool(values.isnan().any()),
        continuous=continuous_columns(x),
        integer_inputs=not x.is_floating_point(),
        input_units=_input_units(schema.inputs),
        labels=schema.inputs.label_features if isinstance(schema.inputs, Table) else (),
        locations=_locations(recipe, schema.inputs),
    )
    return TrainingData(schema, layout, replace(rows, y=values))


def _input_units(codec: Any) -> tuple[float, ...]:
    if isinstance(codec, Table):
        numbers = [column.scale for column in codec.columns if column.kind != "category"]
        return (*numbers, *[1.0] * (codec.feature_shape[0] - len(numbers)))
    return tuple(scales(codec).tolist()) if isinstance(codec, Images) else ()


def _locations(recipe: Recipe, codec: Any) -> tuple[float, ...]:
    if recipe.locations is None:
        return ()
    try:
        return tuple(codec.features(recipe.locations).ravel().tolist())
    except DataError as error:
        raise DataError(f"The inducing locations must be rows like the data's. {error}") from error


def _for_network(
    recipe: Recipe, network: nn.Module, array: np.ndarray, y: Any, classes: Any, reading: Any
) -> tuple[Schema, Any, Any]:
    """An array goes to a user's module in its own shape, unless only images in ours will do."""
    if several(reading["drop"]):
        raise DataError("An array goes to your network whole, so drop does not apply.")
    if array.ndim in (3, 4) and not recipe.tokens:
        # A trained network expects floats on its own scale, which ours would change.
        if array.dtype == np.uint8 or not (recipe.keeps_units or _accepts(network, array)):
            pictured = prepare(array, y, classes=classes, **reading)
            if _accepts(network, pictured[0].inputs.features(array[:2])):  # type: ignore[union-attr]
                return pictured
        if classes is None and any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
            classes = np.asarray(native(y)).dtype.kind in "iu" or None
    # The rows' numbers stand in for the inputs, to learn which rows have an outcome.
    schema, kept, outcomes = prepare(np.arange(len(array)), y, classes=classes, **reading)
    array = array if len(kept) == len(array) else array[np.ravel(kept)]
    # Any column may hold an embedding's codes, so none is standardised.
    standardize = reading["standardize"] and not recipe.tokens
    inputs = Arrays.of(array, standardize, recipe.tokens if array.dtype.kind in "iu" else 0)
    return replace(schema, inputs=inputs), array, outcomes


def _accepts(network: nn.Module, rows: np.ndarray) -> bool:
    try:
        outputs_of(network, torch.tensor(rows[:2], dtype=torch.float32))
    except DataError:
        return False
    return True


def _pixel_family(recipe: Recipe, images: Images) -> Any:
    if recipe.likelihood == "auto":
        return "bernoulli" if images.binary and recipe.noise == "auto" else "normal"
    if recipe.likelihood not in ("bernoulli", "normal", "student-t"):
        raise DataError(f"Pixels take bernoulli, normal or student-t, not {recipe.likelihood}.")
    if recipe.likelihood == "bernoulli" and not images.binary:
        notify(
            "The images have grey levels and the likelihood is Bernoulli, so each level is taken "
            "as the chance that its pixel is on, and pixels are drawn afresh at every step."
        )
    return recipe.likelihood


def _column_families(
    recipe: Recipe, table: Table, outcomes: Any, x: Tensor, standardize: bool
) -> tuple[tuple[Any, ...], Table]:
    """Each column's family, and the table with its numbers scaled as that family needs."""
    families, values = [], table.values(outcomes)
    network = recipe.own_network
    by_pilot = (recipe.likelihood, recipe.noise) == ("auto", "auto") and x.dim() == 2
    by_pilot = by_pilot and not recipe.is_latent and network is None
    by_shape = recipe.likelihood == "auto" and recipe.shapes_columns and not x.shape[1]
    for at, column in enumerate(table.columns):
        family = recipe.family(len(column.classes))
        if column.classes and recipe.likelihood == "bernoulli" and family != "bernoulli":
            raise DataError(
                f"The bernoulli likelihood needs two classes, but {column.name!r} has "
                f"{len(column.classes)}. Use categorical."
            )
        if (
            len(column.classes) == 2
            and network is not None
            and outputs_of(network, x[:2]).shape[1] == 1
        ):
            family = "bernoulli"
        if column.kind == "number" and by_pilot:
            shaped = recipe.shapes_outcomes or has_heaps(values[:, at])
            family = "flexible" if shaped else choose_likelihood(x.numpy(), values[:, at])
            if shaped and (column := column.without_strays(values[:, at], standardize)).limits:
                table = table.with_column(at, column)
                values[:, at] = values[:, at].clip(min(column.limits), max(column.limits))
        elif by_shape and not column.classes and not looks_normal(values[:, at]):
            family = "warped"
        if not column.classes:
            check_support(family, torch.as_tensor(values[:, at]), repr(column.name))
        if unit := family_of(family).unit(values[:, at]):
            table = table.rescaled(at, 0, unit)
        families.append(family)
    return tuple(families), table
