"""The wheel holds every source file and nothing else, and declares what it imports."""

import ast
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution, packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = {"inference", "pyro_models"}
# Only pictures need matplotlib, and only ArviZ 1.x, which brings it, needs arviz_stats.
OPTIONAL = {"matplotlib": {"drawing.py"}, "arviz_stats": {"diagnosis.py"}}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Built from a copy, since an old build folder would lend its files to the wheel.
    copy = tmp_path_factory.mktemp("source")
    for folder in (*PACKAGES, "tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    result = subprocess.run([sys.executable, "-c", build], cwd=copy, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        yield archive


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(str(name), level=0):
                yield name
            case ast.Call(ast.Attribute(ast.Name("collector"), "load"), [ast.Constant(name)]):
                yield name


def test_the_wheel_holds_the_sources_and_nothing_else(wheel):
    sources = (file for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    expected = {file.relative_to(ROOT).as_posix() for file in sources}
    expected |= {f"{package}/py.typed" for package in PACKAGES}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_import_is_declared(wheel):
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.suffix == ".dist-info")
    requirements = map(Requirement, PathDistribution(info).requires)
    declared = {canonicalize_name(each.name) for each in requirements if each.marker is None}
    known = PACKAGES | sys.stdlib_module_names
    for name, distributions in packages_distributions().items():
        if declared & set(map(canonicalize_name, distributions)):
            known.add(name)
    undeclared = {
        (file, name)
        for file in wheel.namelist()
        if file.endswith(".py")
        for name in (path.partition(".")[0] for path in imported_names(wheel.read(file)))
        if name not in known and Path(file).name not in OPTIONAL.get(name, ())
    }
    assert undeclared == set()
