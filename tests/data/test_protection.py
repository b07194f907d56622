"""Nothing that a VAE stores or generates rests on a handful of people."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.problems import animals, brief
from zoo.core.encoding import TrainingData
from zoo.data.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::zoo.Notice")


def visits(people=60, each=8):
    """Patients who come back, and a lookup that singles nobody out."""
    rng = np.random.default_rng(0)
    zone = rng.integers(4, size=people)
    table = pd.DataFrame({"who": [f"Given{i} Family{7 * i}" for i in range(people)]})
    table["patient"], table["salary"] = 7000 + table.index, rng.integers(20_000, 150_000, people)
    table["zone"], table["borough"] = np.array([*"abcd"])[zone], np.array([*"XXYY"])[zone]
    table["illness"] = ["kuru"] * 2 + ["flu", "cold"] * (people // 2 - 1)
    table.loc[0, "salary"] = 98_765_432
    rows = table.loc[table.index.repeat(each)].reset_index(drop=True)
    return rows.assign(pulse=rng.normal(70, 10, len(rows)).round(1))


VISITS = visits()


def described(table, protect=True, **reading) -> TrainingData:
    return zoo.VAE(protect=protect).describe(Source(table, **reading))


@pytest.fixture(scope="module")
def learned():
    return brief(zoo.VAE(), "map", VISITS, steps=5)


def test_samples_hold_no_person_and_keep_types_and_ordinary_lookups(learned):
    drawn = learned.generate(2000, seed=0)
    assert drawn.dtypes.equals(VISITS.dtypes) and drawn.equals(learned.generate(2000, seed=0))
    for name in ("who", "patient"):
        assert drawn[name].is_unique and not drawn[name].isin(VISITS[name]).any()
    assert drawn["salary"].isin(VISITS["salary"]).mean() < 0.01 and drawn["salary"].max() < 1e6
    assert {*drawn["illness"], *learned.generate(500, gaps=True)["illness"]} == {"flu", "cold"}
    lookups = [rule for rule in learned.settings["rules"] if "determines" in rule]
    assert lookups == ["zone determines borough"]


def test_the_file_holds_no_person(learned, tmp_path):
    learned.save(tmp_path / "fit.zoo")
    content = (tmp_path / "fit.zoo").read_bytes()
    for secret in ("Given", "kuru", "98765432", f"{VISITS['salary'].min()}.0"):
        assert secret.encode() not in content
    assert zoo.load(tmp_path / "fit.zoo").generate(9, seed=0).equals(learned.generate(9, seed=0))


def test_the_training_rows_are_still_known_when_they_come_again(learned):
    assert "training rows, which flatter" in learned.diagnose(VISITS)["shift"].message


def test_without_protection_everything_is_learned():
    table = described(VISITS, protect=False).schema.outcomes
    assert table.names == list(VISITS) and "who determines salary" in table.listed_rules()


@pytest.mark.parametrize(
    ("name", "spelled", "reading", "shown"),
    [
        ("First Name", "n{}", {}, True),
        ("contact", "p{}@example.org", {}, True),
        ("code", "555-01-{:04}", {}, True),
        ("code", "c{}", {"types": {"code": "id"}}, True),
        ("patient_id", "c{}", {"drop": "patient_id"}, False),
    ],
)
def test_any_identifier_shows_whose_rows_hold_a_label(name, spelled, reading, shown):
    rows = visits(24, 40)
    rows = rows[["illness", "pulse"]].assign(**{name: rows["patient"].map(spelled.format)})
    table = described(rows, **reading).schema.outcomes
    assert table.names == ["illness", "pulse"] and table.columns[0].classes == ("cold", "flu")
    assert [entry[1] for entry in table.identifiers] == [name] * shown


def test_a_declared_category_is_learned_and_a_declared_id_is_no_input():
    rows = visits(24, 40).drop(columns=["who", "salary"])
    assert "patient" in described(rows, types={"patient": "category"}).schema.outcomes.names
    data = zoo.BNN().describe(Source(rows, target="pulse", types={"zone": "id"}))
    assert "zone" not in data.schema.inputs.names
    with pytest.raises(zoo.DataError, match="never learned"):
        described(rows, target="pulse", types={"pulse": "id"})


def test_blurring_keeps_point_masses_grids_empty_stretches_and_the_spread():
    rng = np.random.default_rng(0)
    fees = np.where(rng.random(500) < 0.4, 0, 1000 + rng.gamma(3, 500, 500).round() / 2)
    data = described(pd.DataFrame({"fee": fees}))
    blurred = data.schema.outcomes.decode(data.rows.y, sample=True)["fee"]
    assert ((blurred == 0) == (fees == 0)).all() and (blurred[fees > 0] > 900).all()
    assert (blurred % 0.5 == 0).all() and blurred.std() == pytest.approx(fees.std(), rel=0.02)
    assert blurred.max() < fees.max() and (blurred != fees)[fees > 0].mean() > 0.85


def test_too_few_people_are_refused():
    with pytest.raises(zoo.DataError, match="protect=False"):
        described(animals(5))


@pytest.mark.slow
@pytest.mark.parametrize("model", [zoo.VAE(), zoo.GPLVM()], ids=["vae", "gplvm"])
def test_an_unseen_label_stops_no_batch(model):
    result, new = brief(model, "map", animals(60), steps=5), animals(3, seed=1)
    new.loc[0, "kind"], new.loc[0, "width"] = "winged", np.nan
    unknown = result.log_prob(new.assign(kind=new["kind"].mask(new.index == 0)))
    assert result.log_prob(new) == pytest.approx(unknown - [np.log(120), 0, 0], abs=1e-4)
    filled = result.impute(new)
    assert filled["kind"].equals(new["kind"]) and filled.notna().all().all()
    assert np.isfinite(result.encode(new)).all() and result.diagnose(new)["shift"]
    with pytest.raises(zoo.DataError, match="never saw"):
        result.generate(1, {"kind": "winged"})
