"""From the data arguments of a fit to its schema.

`Source` holds them as they were given. `Columns.of` is the one check that every table goes through,
whichever model it is for. `Columns.prepared` then works out how to encode each column.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import pandas as pd

from zoo.data import roles
from zoo.data.cells import changed, declared_labels
from zoo.data.column import POOLED, Kind
from zoo.data.files import LabelledImages, several
from zoo.data.frames import is_images, is_numeric, named, native, without_labels
from zoo.data.images import Images
from zoo.data.kinds import (
    Classes,
    convert_outcomes,
    describe_outcomes,
    describe_table,
    labels_images,
    wants_classes,
)
from zoo.data.schema import Codec, Schema, check_lengths
from zoo.data.spelling import LINE, find, fold, require
from zoo.data.table import Table
from zoo.errors import DataError, notify

MOST_COLUMNS = 100_000
"""A table that is wider is nearly always transposed, and would take minutes to describe."""
MOST_VALUES = 1 << 32
"""Of the encoded inputs in memory, in which a category takes a value for each class: 16 GB."""


def _left_out(rows: Any, total: int) -> None:
    cure = " The default zoo.BNN() can learn from them too." * (2 * len(rows) >= total)
    notify(f"Left out {len(rows)} of {total} rows that have no outcome.{cure}")


@dataclass(frozen=True)
class Source:
    """The user's data, not yet read, with all that they said about its columns.

    A recipe's `prepare` reads it. `zoo.fit` explains the fields that are its arguments.
    """

    data: Any
    y: Any = None
    target: Any = None
    drop: Any = ()
    types: Mapping[Any, str] | None = None
    standardize: bool = True
    roles: Mapping[str, Any] = field(default_factory=dict)
    """Those of `sample_weight`, `exposure`, `event`, `group` and `time` that were given."""
    validation: Any = None
    """Held-out rows of the user's own choosing."""
    closing: ExitStack = field(default_factory=ExitStack)
    """Closes any scratch files when the fit is done."""
    labels: Any = None
    """Outcomes that came with the data, as a dataset's do. A model of all the data ignores them."""
    is_sample: bool = False
    """Whether the data is a sample of a stream, and so cannot show what holds in every row."""
    unlabelled: Callable[[Any, int], None] = _left_out
    """Called with the inputs of any rows that have no outcome, and the count of all rows."""
    pools: bool = False
    """Whether the recipe will learn effects for free text and keys, which are then inputs."""


class Prepared(NamedTuple):
    """A schema, and the training rows in the form that its codecs take."""

    schema: Schema
    inputs: Any
    outcomes: Any
    roles: roles.Values


@dataclass(frozen=True, eq=False)
class Columns:
    """The user's data, read and checked: every name resolved, and every part paired row by row."""

    source: Source
    x: Any
    """All the columns of the data as a frame, or an array of images."""
    y: Any
    """The outcomes likewise, or None."""
    forms: tuple[Any, Any]
    """How x and y were given: see `Table.form`."""
    targets: list[str]
    """The columns of x that are outcomes."""
    dropped: list[str]
    """The columns of x that are neither inputs nor outcomes."""
    kinds: dict[str, Kind]
    """What `types` declares."""
    roles: dict[str, pd.Series]
    classes: Classes
    latent: bool

    @classmethod
    def of(cls, source: Source, classes: Classes = None, latent: bool = False) -> Self:
        """Read and check the data. Rows of no weight are left out.

        `classes` makes outcomes classes (True) or numbers (False) whatever they look like: all, or
        each that it names. A `latent` model needs no outcome: it then models all of the data.
        """
        targets, dropped, declared = several(source.target), several(source.drop), _kinds(source)
        y = roles.paired(source.data, source.y)
        if y is not None and targets:
            raise DataError("Give the outcome as y or as target, not both.")
        lone = len(targets) == 1 or np.ndim(y) == 1
        if classes is None and lone and {"exposure", "event"} & source.roles.keys():
            classes = False  # A count or a duration is a number, even if it is only 0 or 1.
        data, labels = _read(source, declared, classes), source.labels
        form = _form(data)
        if isinstance(data, LabelledImages):
            if y is None and not latent:
                classes = classes is not False
            labels, data = data.labels, data.images
        if y is None and not targets and not latent and (y := labels) is None:
            raise DataError(
                "There is no outcome to learn. Name its column with `target`, or give its values "
                "as y. A dataset returns (inputs, outcome), or a dict with `labels`."
            )
        if is_images(data) and (targets or dropped):
            raise DataError(
                "Images have no columns for `target` or `drop` to name. For an outcome, keep each "
                "class in its own folder, or give its values as y."
            )
        x, given = _frame(data, "x"), data if y is None else native(y, empty_rows=False)
        targets = _resolved(targets, _names(x), data, "named as the target")
        dropped = _resolved(dropped, _names(x), data, "named in `drop`")
        y = x[targets] if targets else None if y is None else _frame(given, "y")
        check_lengths(len(x), len(x if y is None else y))
        names = _names(x) + _names(y)
        kinds = {_resolved([n], names, data, "named in `types`")[0]: k for n, k in declared.items()}
        forms = form, _form(given)
        for name in [name for name, kind in kinds.items() if kind not in get_args(Kind)]:
            if name in _names(y):
                raise DataError(
                    f"`types` makes the outcome {name!r} an id, which is never learned."
                )
            dropped.append(name)
            del kinds[name]
        found = cls(source, x, y, forms, targets, dropped, kinds, {}, classes, latent)
        found._check_pooled()
        return found._with_roles(data)

    def _check_pooled(self) -> None:
        for name, kind in self.kinds.items():
            if kind in POOLED and (not self._pools or name in _names(self.y)):
                raise DataError(
                    f"`types` makes {name!r} {kind!r}, which suits only an input of the "
                    "zoo's own BNN or DeepGP. Give it another type, or drop it."
                )

    @property
    def _pools(self) -> bool:
        return self.source.pools and not self.latent and isinstance(self.y, pd.DataFrame)

    @property
    def offered(self) -> list[str]:
        """The columns of x that may be inputs."""
        taken = {*self.targets, *self.dropped}
        return [name for name in _names(self.x) if name not in taken]

    def rows(self, kept: np.ndarray) -> Self:
        """Only the rows where the mask is true."""
        if kept.all():
            return self
        found = {role: series[kept] for role, series in self.roles.items()}
        y = None if self.y is None else self.y[kept]
        return replace(self, x=self.x[kept], y=y, roles=found)

    def _with_roles(self, data: Any) -> Self:
        """A role's column is no input, except that time always is."""
        found, names, dropped = {}, _names(self.x), [*self.dropped]
        for role, given in self.source.roles.items():
            if roles.is_name(given):
                (name,) = _resolved([given], names, data, f"named as `{role}`")
                if name in self.targets:
                    raise DataError(
                        f"{name!r} is both the outcome and `{role}`. Name another column."
                    )
                found[role], dropped = self.x[name], dropped + [name] * (role != "time")
                continue
            found[role] = roles.given_series(role, given, data, len(self.x))
            # New data gives a role under the name of its column, so none may be taken for it.
            if find([role], names)[0]:
                raise DataError(
                    f"The data has a column {role!r}, and {role} is given as values too. Pass the "
                    "column's name, or rename it."
                )
        result = replace(self, roles=found, dropped=dropped)
        if names and "time" in found and found["time"].name not in names:
            x = self.x.assign(time=found["time"].array)
            result = replace(result, x=x, forms=("frame", self.forms[1]))
        if (weights := found.get("sample_weight")) is None:
            return result
        return result.rows(roles.described({"sample_weight": weights}, {})[1]["sample_weight"] > 0)

    def with_outcomes(self, pictured: bool) -> tuple[Codec, Self]:
        """The outcomes' codec, and the rows that have one. Labels of images tend to be classes."""
        if is_images(self.y):
            return Images.of(self.y), self
        y, kinds, kept = convert_outcomes(self.y, self.kinds, self.classes, pictured)
        if not self.latent and (dated := [name for name in kinds if kinds[name] == "date"]):
            raise DataError(
                f"The outcome {dated[0]!r} holds dates, but predictions are numbers or classes. "
                "Subtract a start date, and predict the number of days since then."
            )
        if not kept.all() and not self.source.is_sample:
            self.source.unlabelled(self.x[~kept], len(kept))
        found = replace(self, y=y).rows(kept)
        _check_size(found.x)
        columns = describe_outcomes(
            found.y, kinds, self.kinds, self.classes, self.source.standardize
        )
        return Table(columns, form=self.forms[1]), found

    def inputs(self) -> tuple[Codec, Any]:
        """The codec of the columns that are offered, and x converted for it."""
        if is_images(self.x):
            return Images.of(self.x), self.x
        names, offered, kinds = _names(self.x), self.offered, dict(self.kinds)
        if len(names) > MOST_COLUMNS:
            raise DataError(
                f"The data has {len(names):,} columns and the limit is {MOST_COLUMNS:,}. "
                "Rows go along the first axis: transpose it, or keep fewer columns."
            )
        if is_images(self.y) and len(offered) == 1 and labels_images(self.x[offered[0]]):
            kinds.setdefault(offered[0], "category")
        modelled, plain = self.y is None, self.forms[0] == "array"
        clock = [str(self.roles["time"].name)] if "time" in self.roles else []
        x, columns = describe_table(
            self.x, offered, kinds, self.source.standardize, modelled, plain, clock, self._pools
        )
        wider = (offered, [name for name in names if name not in self.targets], names)
        layouts = dict.fromkeys(tuple(layout) for layout in wider if len(layout) > len(columns))
        table = Table(columns, tuple(layouts), self.forms[0])
        if not modelled:
            _check_values(len(x), table)
        return table, x.to_numpy() if plain and all(c.kind != "date" for c in columns) else x

    def prepared(self) -> Prepared:
        """With no outcome, all of the data is the outcomes and the inputs are None."""
        _check_size(self.x)
        if self.y is None:
            (codec, x), (columns, values) = self.inputs(), roles.described(self.roles, self.kinds)
            return Prepared(Schema(None, codec, roles=tuple(columns.items())), None, x, values)
        outcomes, labelled = self.with_outcomes(is_images(self.x))
        return labelled.encoded_by(outcomes, *labelled.inputs())

    def encoded_by(self, outcomes: Codec, inputs: Any, x: Any) -> Prepared:
        """Given the two codecs, and x in the form that the second takes."""
        columns, values = roles.described(self.roles, self.kinds)
        weights = values.get("sample_weight", np.ones(1))
        if (weights % 1).any() and not 0.1 < (mean := weights.mean()) < 10:
            notify(
                f"The weights average {mean:.3g}, and each row counts as that many. If they only "
                "say which rows matter more, as a survey's do, divide them by their mean."
            )
        schema = Schema(inputs, outcomes, tuple(self.targets), tuple(columns.items()))
        return Prepared(schema, x, self.y, values)


def _kinds(source: Source) -> dict[Any, Kind]:
    types: Any = source.types or {}
    if not isinstance(types, Mapping):
        raise DataError(f'types must be a dict such as {{"zip": "category"}}, not {types!r}.')
    for name, kind in types.items():
        if kind not in (*get_args(Kind), "id"):
            raise DataError(
                f"`types` makes {name!r} a {kind!r}. Use 'number', 'category', 'date', 'text', "
                "'key' or 'id'."
            )
    return dict(types)


def _read(source: Source, declared: Mapping[Any, Kind], classes: Classes) -> Any:
    """The data as `native` gives it, with a file's labels kept as they are written."""
    targets, group = several(source.target), source.roles.get("group")
    labelled = {fold(name) for name, kind in declared.items() if kind == "category"}
    labelled |= {fold(name) for name in targets if wants_classes(classes, name)}
    unused = [*several(source.drop), *([group] if roles.is_name(group) else [])]
    unused += [name for name, kind in declared.items() if kind in POOLED]
    verbatim = labelled | ({*map(fold, unused)} - {*map(fold, targets)})
    data = native(source.data, lambda name: fold(name) in verbatim, empty_rows=False)
    if isinstance(data, pd.DataFrame) and data.index.name == LINE:
        return changed(data, [n for n in _names(data) if fold(n) in labelled], declared_labels)
    return data


def _resolved(wanted: Iterable[Any], names: list[str], data: Any, purpose: str) -> list[str]:
    """The columns that an option names, each once. An array's can be named by position."""
    width = data.shape[1] if isinstance(data, np.ndarray) and data.ndim == 2 else 0
    spelled = [
        names[name] if isinstance(name, int | np.integer) and -width <= name < width else name
        for name in wanted
    ]
    return list(dict.fromkeys(require(spelled, names, purpose)))


def _frame(data: Any, prefix: str) -> Any:
    data = without_labels(data)
    return data if is_images(data) else named(data, prefix)


def _names(frame: Any) -> list[str]:
    return list(frame.columns) if isinstance(frame, pd.DataFrame) else []


def _form(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        return "numbered" if data.columns.inferred_type == "integer" else "frame"
    if isinstance(data, pd.Series) and data.name is not None:
        return "frame"
    return "array" if is_numeric(data) else "unnamed"


def _check_size(rows: Any) -> None:
    if len(rows) == 1:
        raise DataError("The data has a single row (1 sample). Fitting needs at least two.")
    if not rows.size:
        raise DataError(f"The data is empty: its shape is {rows.shape}. Fitting needs two rows.")


def _check_values(rows: int, table: Table) -> None:
    (width,) = table.feature_shape
    if rows * width > MOST_VALUES:
        raise DataError(
            f"{rows:,} rows of {width:,} encoded values need {rows * width / 2**28:,.0f} GB, and "
            f"the limit in memory is {MOST_VALUES // 2**28} GB. Drop columns with many categories, "
            "or pass the path of a Parquet or .npy file, which is streamed."
        )
