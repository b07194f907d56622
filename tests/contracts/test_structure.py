"""No code outside a model's or guide's own files asks which one it has."""

import ast
import inspect
import re
from pathlib import Path

from pyro.infer import autoguide

import zoo

ROOT = Path(zoo.__file__).parents[1]
OWN = ("zoo/models/bnn.py", "zoo/models/vae/", "zoo/models/gp/", "zoo/mcmc/draws.py", "guides/")
SHARED = {"Amortised", "Choice"}
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in ("zoo", "guides")
    for path in (ROOT / package).rglob("*.py")
}


def particular():
    own = (tree for path, tree in TREES.items() if path.startswith(OWN))
    names = {n.name for tree in own for n in ast.walk(tree) if isinstance(n, ast.ClassDef)}
    return (names | set(dict(inspect.getmembers(autoguide, inspect.isclass)))) - SHARED


def questions(tree):
    """The words in each test of a type, and in each comparison."""
    for node in ast.walk(tree):
        asks = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if asks or isinstance(node, ast.Compare | ast.MatchClass):
            yield from re.findall(r"\w+", ast.unparse(node))


def test_only_their_own_files_test_for_a_model_or_a_guide():
    names = particular()
    assert {"BNN", "Stack", "BernoulliDropout", "AutoDelta", "Draws"} <= names
    assert "AutoDelta" in questions(TREES["guides/foreign.py"])
    others = {path: tree for path, tree in TREES.items() if not path.startswith(OWN)}
    assert not {(path, n) for path, tree in others.items() for n in questions(tree) if n in names}
