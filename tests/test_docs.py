"""Runs the Python blocks of each page in order, as one program."""

import pathlib
import re
import subprocess
import sys

import pytest

from tests.generators import coverage

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(page))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def listed_as_left(row):
    text = (ROOT / "docs" / "generated.md").read_text()
    return re.findall(r"`(\w+)`", re.search(rf"^\| {row} \|(.*)", text, re.M)[1])


@pytest.mark.parametrize("generator", ["llvm", pytest.param("triton", marks=pytest.mark.triton)])
def test_the_primitives_that_are_left_to_xla_are_listed(generator):
    in_this_jax = [name for name in listed_as_left("any type") if name in coverage.PRIMITIVES]
    assert in_this_jax == coverage.left_by(generator)


def test_the_complex_functions_that_are_left_to_xla_are_listed():
    assert listed_as_left("complex numbers, elementwise") == coverage.left_on_complex_numbers()
