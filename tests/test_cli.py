import io
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import guides
import zoo
from zoo.cli import main
from zoo.cli.command import as_flags

QUICK = "--steps 5 --members 1 --no-compile"


def run(line, status=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def printed(line):
    return pd.read_csv(io.StringIO(run(line).stdout), dtype={"shop": str})


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A table in which y = 100 + 2x + 5 [shop is 007] + N(0, 0.5²), images, and fits to both."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=200), "shop": rng.choice(["007", "012"], 200)})
    table["y"] = 100 + 2 * table.x + 5 * (table.shop == "007") + rng.normal(0, 0.5, 200)
    with chdir(folder := tmp_path_factory.mktemp("prepared")):
        table.to_csv("sales.csv", index=False)
        table.to_csv("german.csv", index=False, sep=";", decimal=",")
        np.save("images.npy", rng.integers(0, 256, (30, 6, 5, 3), np.uint8))
        Path("stray.csv").write_text("x;y\n1,5;2\n\nten;3\n2,5;4\n3,5;1\n")
        Path("empty.csv").write_text("x,y\n")
        run("fit sales.csv --target y --hidden none --guide map --steps 600 --lr 0.03 -o bnn.zoo")
        run(f"fit sales.csv --model vae --latent 2 {QUICK} -o vae.zoo")
        run(f"fit images.npy --model vae --hidden 4 {QUICK} -o images.zoo")
    return folder


@pytest.fixture
def files(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))


def test_help_imports_nothing_heavy():
    program = (
        "import sys; from zoo.cli import main\n"
        "for command in [[], *([name] for name in main.commands)]:\n"
        "    main([*command, '--help'], standalone_mode=False)\n"
        "assert not {'torch', 'arviz', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_output_survives_a_code_page_that_lacks_a_character(monkeypatch):
    monkeypatch.setattr(guides, "describe", lambda name: "mean ± σ ≥ 0")
    result = CliRunner(charset="cp1252").invoke(main, ["list"], catch_exceptions=False)
    assert r"mean ± \u03c3 \u2265 0" in result.stdout


def test_a_diagnosis_prints_on_any_code_page(files):
    for name in ("bnn.zoo", "vae.zoo"):
        assert str(zoo.load(name).diagnose("sales.csv")).isascii()


def test_list_names_every_choice():
    first_words = {line.split()[0] for line in run("list").stdout.splitlines() if line}
    assert {"bnn", "vae", *guides.names()} <= first_words


@pytest.mark.slow
def test_fit_passes_its_options_on_and_keeps_stdout_clean(files):
    result = run(
        "fit german.csv --sep ';' --decimal , --target y --type shop=category --guide dropout "
        "--hidden 4,3 --prior laplace --likelihood student-t --noise 0.5 --batch-size 16 "
        "--activation tanh --prior-scale 2 "
        f"--lr 0.02 --kl-weight 0.5 --validation 0 --seed 3 {QUICK} -o new.zoo"
    )
    assert result.stdout == "" and "FAIL  convergence" in result.stderr
    fit = zoo.load("new.zoo")
    expected = {"guide": "dropout", "hidden": (4, 3), "prior": "laplace", "noise": 0.5, "lr": 0.02}
    expected |= {"batch_size": 16, "kl_weight": 0.5, "validation": 0, "seed": 3, "steps": 5}
    expected |= {"activation": "tanh", "prior_scale": 2}
    assert {name: fit.settings[name] for name in expected} == expected
    assert fit.schema.inputs.columns[1].classes == ("007", "012")


def test_notices_are_plain_lines(files):
    table = pd.read_csv("sales.csv")
    table.assign(y=table.y.mask(table.index < 3)).to_csv("gaps.csv", index=False)
    result = run(f"fit gaps.csv --target y --drop shop -q {QUICK} -o new.zoo")
    assert result.stderr.startswith("Notice: Left out 3 of 200 rows that have no outcome.\nDiag")


def test_predict_gives_the_library_s_answer(files):
    answer = printed("predict bnn.zoo sales.csv")
    expected = zoo.load("bnn.zoo").predict("sales.csv").to_frame()
    pd.testing.assert_frame_equal(answer, expected, check_dtype=False)
    assert (answer["mean"] - pd.read_csv("sales.csv").y).std() == pytest.approx(0.5, abs=0.1)
    assert run("predict bnn.zoo german.csv --sep ';' --decimal , -o out.csv").stdout == ""
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), answer)


def test_generate_outcomes_for_given_inputs(files):
    drawn = printed("generate bnn.zoo -n 500 --given x=1.5 --given shop=007 --seed 0")
    assert drawn.shape == (500, 1)
    assert drawn.y.mean() == pytest.approx(108, abs=0.3)
    assert drawn.y.std() == pytest.approx(0.5, abs=0.15)


def test_generate_rows_repeats_only_with_a_seed(files):
    rows = printed("generate vae.zoo -n 50 --seed 1")
    assert rows.shape == (50, 3) and set(rows.shop) == {"007", "012"}
    assert rows.equals(printed("generate vae.zoo -n 50 --seed 1"))
    assert run("generate vae.zoo").stdout != run("generate vae.zoo").stdout


def test_a_name_and_a_value_may_hold_an_equals_sign(files):
    ages = np.repeat(["<=50", ">50"], 20)
    table = pd.DataFrame({"n": np.arange(40) / 3, "n=1": [2, 3] * 20, "age": ages})
    table.to_csv("signs.csv", index=False)
    run(f"fit signs.csv --model vae --type n=1=category {QUICK} -o signs.zoo")
    assert zoo.load("signs.zoo").schema.outcomes.columns[1].classes == (2, 3)
    rows = printed("generate signs.zoo -n 20 --given N=1=3 --given 'age=<=50' --given n=1")
    assert rows.drop_duplicates().to_numpy().tolist() == [[1, 3, "<=50"]]


def test_impute_leaves_the_columns_that_the_fit_ignores(files):
    Path("gaps.csv").write_text("x,shop,y,balance,note\n0.5,007,,-0.60,NA\n1.5,012,103,2,-\n")
    rows = [line.split(",") for line in run("impute vae.zoo gaps.csv").stdout.splitlines()[1:]]
    assert 90 < float(rows[0].pop(2)) < 115 and float(rows[1].pop(2)) == 103
    assert rows == [["0.5", "007", "-0.60", ""], ["1.5", "012", "2", "-"]]


def test_an_empty_row_keeps_its_place(files):
    Path("rows.csv").write_text("x,shop,y\n-2,012,96\n,,\n2,007,109\n")
    assert printed("predict bnn.zoo rows.csv")["mean"].tolist() == pytest.approx(
        [96, 102.5, 109], abs=1
    )
    filled = printed("impute vae.zoo rows.csv")
    assert filled.y[::2].tolist() == [96, 109] and filled.notna().all(axis=None)


def test_impute_numbers_the_copies_of_an_array(files):
    np.save("rows.npy", [[0.5, 1.5], [2.5, np.nan], [1.5, 3.5]])
    run(f"fit rows.npy --model vae --no-protect --validation 0 {QUICK} -o rows.zoo")
    copies = printed("impute rows.zoo rows.npy --draws 2")
    assert list(copies) == ["draw", "x0", "x1"] and copies.draw.tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.slow
def test_compare_keeps_the_digits_of_small_units_and_gives_a_notice_once(files):
    table = pd.read_csv("sales.csv").drop(columns="shop").assign(y=lambda t: t.y * 1e-8, same=1)
    table.to_csv("small.csv", index=False, sep=";")
    pairs = "--pair bnn:map --pair bnn:dropout --folds 2"
    result = run(f"compare small.csv --sep ';' --target y {pairs} --lr 0.01 -q {QUICK}")
    assert pd.read_csv(io.StringIO(result.stdout)).rmse.between(1e-8, 1e-7).all()
    assert result.stderr.count("'same' (constant)") == 1


@pytest.mark.slow
def test_simulate_gives_the_library_s_answer(files):
    table = pd.read_csv("sales.csv")[["x", "y"]][:40].assign(day="01/02/2024")
    table.to_csv("run.csv", index=False)
    run(f"fit run.csv --model recurrent-gp --target y --drop day --lags 2 {QUICK} -o run.zoo")
    expected = zoo.load("run.zoo").simulate(table, history=table).to_frame()
    answer = printed("simulate run.zoo run.csv --history run.csv --sep ,")
    pd.testing.assert_frame_equal(answer, expected, check_dtype=False, atol=1e-4)
    assert "zoo simulate" in run("predict run.zoo run.csv", status=2).stderr
    assert "zoo simulate" in run("generate run.zoo", status=2).stderr


def test_generate_images_as_an_array_or_a_grid(files):
    run("generate images.zoo -n 4 --seed 0 -o out.npy")
    run("generate images.zoo -n 4 --seed 0 -o out.png")
    images = np.load("out.npy")
    assert (images.shape, images.dtype) == ((4, 6, 5, 3), np.uint8)
    with Image.open("out.png") as grid:
        np.testing.assert_array_equal(np.asarray(grid)[8:14, 7:12], images[3])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit absent.csv --target y -o bnn.zoo", "absent.csv"),
        ("fit empty.csv --target y -o bnn.zoo", "row"),
        ("fit sales.csv --target price -o bnn.zoo", "price"),
        ("fit sales.csv -o bnn.zoo", "with --target."),
        ("fit stray.csv --sep ';' --target y -o bnn.zoo", "line 4 has 'ten'"),
        ("fit sales.csv --sep , --target y --type shp=category -o bnn.zoo", "named in --type"),
        ("fit sales.csv --target y --type shop=words -o bnn.zoo", "--type makes 'shop'"),
        ("fit sales.csv --target y --header 0 -o bnn.zoo", "--header must be"),
        ("fit sales.csv --target y --kl-weight -1 -o bnn.zoo", "--kl-weight must be"),
        ("fit images.npy --model vae --missing 0 -o bnn.zoo", "--missing does not apply"),
        ("fit sales.csv sales.csv --target y -o bnn.zoo", "one DATA"),
        ("compare sales.csv --target y --pair bnn:map --pair bnn:mpa", "Unknown guide 'mpa'"),
        ("compare sales.csv --target y -o ranks.doc", "table to ranks.doc"),
        ("report bnn.zoo -o vae.zoo", "Use .html"),
        ("simulate bnn.zoo sales.csv", "recurrent-gp"),
        ("impute bnn.zoo sales.csv", "cannot fill missing values"),
        ("generate vae.zoo --given x=1,234", "decimal mark. Write numbers as 1234.5"),
        ("generate vae.zoo --given x=1 --given x=2", "twice"),
        ("fit sales.csv --target y", "--output"),
        ("fit sales.csv --target y --guide dropuot -o bnn.zoo", "mean-field"),
        ("fit sales.csv --target y --model forest -o bnn.zoo", "bnn, vae"),
        ("fit sales.csv --target y --latent 2 -o bnn.zoo", "--latent"),
        ("fit sales.csv --target y --hidden wide -o bnn.zoo", "50,50"),
        ("fit sales.csv --target y --type shop -o bnn.zoo", "--type"),
        ("fit sales.csv --target y --members many -o bnn.zoo", "members"),
        ("fit sales.csv --target y --steps 0 -o bnn.zoo", "steps"),
        ("fit sales.csv --target y --lr 1e30 --steps 200 -q -o bnn.zoo", "lr"),
        ("fit sales.csv --target y -o ../work/sales.csv", "is an input"),
        ("fit absent.csv --target y -o nowhere/new.zoo", "Cannot write"),
        ("fit sales.csv --target y -o .", "folder"),
        ("fit sales.csv --target y --checkpoint new.zoo -o ./new.zoo", "another output"),
        ("fit sales.csv --target y --checkpoint sales.csv -o new.zoo", "is an input"),
        ("compare sales.csv --target y --save new.csv -o new.csv", "another output"),
        ("predict bnn.zoo sales.csv --quantiles low", "--quantiles"),
        ("predict bnn.zoo sales.csv -o sales.csv", "is an input"),
        ("predict bnn.zoo sales.csv -o vae.zoo", "table to vae.zoo. Use .csv"),
        ("predict sales.csv bnn.zoo", "sales.csv"),
        ("predict vae.zoo sales.csv", "zoo generate"),
        ("generate vae.zoo -o vae.zoo", "is an input"),
        ("generate vae.zoo -n 0 -o sales.csv", "positive"),
        ("generate vae.zoo --given nope=1", "nope"),
        ("generate bnn.zoo", "x, shop"),
        ("generate bnn.zoo --given x=1", "shop"),
        ("generate images.zoo -o sales.csv", ".png"),
    ],
)
def test_bad_input_is_one_line_and_harms_no_file(files, line, cause):
    before = contents()
    result = run(line, status=2)
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: ") and cause in message
    assert result.stdout == "" and contents() == before


@pytest.mark.parametrize("model", ["deep-gp --layers 1 --target y", "GPLVM --no-protect"])
def test_a_fit_that_needs_its_rows_is_refused_before_it_trains(files, model, monkeypatch):
    monkeypatch.setattr(zoo, "fit", lambda *_, **__: pytest.fail("It began to train."))
    assert "--include-data" in run(f"fit sales.csv --model {model} -o new.zoo", 2).stderr


@pytest.mark.slow
def test_demo_writes_its_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("demo --steps 5").stdout.count("Diagnosis:") == 2
    assert {path.name for path in Path("zoo-demo").iterdir()} == {"predictions.png", "digits.png"}


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ('Say zoo.read(path, decimal=".") or decimal=",".', "Say --decimal . or --decimal ,."),
        ("zoo.read(path, dayfirst=True) or dayfirst=False.", "--dayfirst or --monthfirst."),
        ('zoo.read(path, header=False), header=3, sep=";"', "--header none, --header 3, --sep ';'"),
        ("zoo.read(path, size=(28, 20)) resizes", "--size 28,20 resizes"),
        ("in zoo.read(path, missing=[...]). Or sheet=.", "in --missing. Or --sheet."),
        ("give types={'Body Mass': 'date'}.", "give --type 'Body Mass=date'."),
        ('types={name: "number" or "date"}.', "--type COL=number or date."),
        ("The fit's `kl_weight` isn't `row`", "The fit's --kl-weight isn't `row`"),
        ("give zoo.read(path, missing=-999).", "give --missing -999."),
        ("Pass new rows to diagnose().", "Pass new rows to `zoo report`."),
        ("Column 'seed=1' has 'lr=2'", "Column 'seed=1' has 'lr=2'"),
    ],
)
def test_messages_name_flags(python, flags):
    assert as_flags(python) == flags


def test_a_fit_is_scored_explained_and_asked_for_quantiles(files):
    own, table = zoo.load("bnn.zoo"), pd.read_csv("sales.csv", dtype={"shop": str})
    assert printed("evaluate bnn.zoo sales.csv").iloc[0].to_dict() == pytest.approx(
        own.evaluate(table)
    )
    assert printed("explain bnn.zoo sales.csv")["column"].tolist() == ["shop", "x"]
    assert printed("explain bnn.zoo").set_index("parameter")["mean"]["x"] == pytest.approx(
        2, abs=0.1
    )
    effect = printed("explain bnn.zoo sales.csv --effect shop").set_index("shop")["mean"]
    assert effect["007"] - effect["012"] == pytest.approx(5, abs=0.2)
    found = printed("predict bnn.zoo sales.csv --level 0.5 --quantiles 0.25,0.9")
    np.testing.assert_allclose(found["low"], found["q0.25"])
    np.testing.assert_allclose(found["q0.9"], own.predict(table).quantile(0.9), rtol=1e-6)
    for wrong, message in (
        ("--level 90", "--level must be"),
        ("--quantiles 2", "--quantiles must"),
    ):
        assert message in run(f"predict bnn.zoo sales.csv {wrong}", 2).stderr
    assert "data" in run("explain bnn.zoo --effect x", 2).stderr


def test_roles_and_held_out_rows_come_from_flags(files):
    table = pd.read_csv("sales.csv", dtype={"shop": str}).assign(hours=np.arange(200) % 3 + 1)
    table[:150].to_csv("first.csv", index=False)
    table[150:].to_csv("later.csv", index=False)
    roles = "--exposure hours --group shop --validation later.csv --likelihood y=normal"
    run(f"fit first.csv --target y {roles} {QUICK} -o shops.zoo")
    settings = zoo.load("shops.zoo").settings
    assert [settings[key] for key in ("exposure", "group", "likelihood")] == [
        "hours",
        "shop",
        "normal",
    ]
    assert "no column 'hours'" in run("predict shops.zoo sales.csv", 2).stderr
    run(f"fit first.csv --target y {roles} {QUICK} -o later.csv", 2)


def test_columns_are_kept_beside_the_answers_as_they_are_written(files):
    Path("new.csv").write_text("ref,x,shop,mean\n0042,0.5,007,1\n,,,\n0043,1,012,2\n")
    found = run("predict bnn.zoo new.csv --keep shop --keep REF").stdout.splitlines()
    assert found[0].startswith("shop,ref,mean,") and found[1].startswith("007,0042,10")
    assert found[3].startswith("012,0043,10")
    assert "'other'" in run("predict bnn.zoo new.csv --keep other", 2).stderr
    assert "its own 'mean'" in run("predict bnn.zoo new.csv --keep mean", 2).stderr


def test_score_gives_each_row_its_log_density(files):
    table = zoo.read("sales.csv")
    expected = {
        "vae": zoo.load("vae.zoo").log_prob(table),
        "bnn": zoo.load("bnn.zoo").predict(table).log_prob(table.y),
    }
    for name, densities in expected.items():
        found = printed(f"score {name}.zoo sales.csv")
        assert list(found) == ["x", "shop", "y", "log_prob"] and found.shop.equals(table.shop)
        np.testing.assert_allclose(found.log_prob, densities, rtol=1e-5)
    assert list(printed("score vae.zoo sales.csv --keep shop")) == ["shop", "log_prob"]
    assert printed("score images.zoo images.npy").shape == (30, 1)


def test_rows_are_explained_and_drift_is_named(files):
    Path("new.csv").write_text("ref,x,shop\n" + "a,1,007\n" * 30)
    found = printed("explain bnn.zoo new.csv --rows --keep ref")
    assert list(found) == ["ref", "x", "shop", "baseline"]
    assert found.x[0] == pytest.approx(2, abs=0.2)
    assert "only with --rows" in run("explain bnn.zoo new.csv --keep ref", 2).stderr
    assert "needs DATA" in run("explain bnn.zoo --rows", 2).stderr
    assert printed("drift bnn.zoo new.csv").reason.str.contains("stuck").all()
    assert not printed("drift vae.zoo sales.csv").drifted.any()
