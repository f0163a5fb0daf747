"""Runs the docs' examples, and holds the API reference to the docstrings."""

import doctest
import importlib.util
import re
import shlex

import pytest
from support import ROOT

from docs import make_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def commands(block):
    found = re.findall(r"python -m (train\.\w+)(.*)", block.replace("\\\n", " "))
    return [(importlib.import_module(module), shlex.split(arguments, comments=True)) for module, arguments in found]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    """Python blocks, and the commands in `console` blocks, run in order. Those in `sh` blocks take too long."""
    if "import keras_hub" in page.read_text(encoding="utf-8"):
        pytest.importorskip("keras_hub")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved_models").mkdir()
    (tmp_path / "saved_models/vae_2bit").symlink_to(ROOT / "saved_models/vae_2bit")
    namespace = {}
    for language, code in re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M):
        if language == "python":
            exec(code, namespace)
        for module, arguments in commands(code) if language == "console" else ():
            module.main(arguments + ["--steps", "100"] * (module.__name__ != "train.predict"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for module, arguments in commands("".join(blocks(page, "(?:sh|bash)"))):
        module.parser().parse_args(arguments)
    for name in re.findall(r"python -m ((?:benchmarks|docs)[\w.]+)", page.read_text(encoding="utf-8")):
        assert importlib.util.find_spec(name), name
    for target in re.findall(r"\]\(([^)#:=]+)[)#]", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


MODULES = [path for folder in ("nib_tfp", "models", "train") for path in sorted((ROOT / folder).rglob("*.py"))]


@pytest.mark.parametrize(
    "path", [path for path in MODULES if ">>>" in path.read_text("utf-8")], ids=lambda path: path.stem
)
@pytest.mark.slow
def test_docstring_examples(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    outcome = doctest.testmod(importlib.import_module(name))
    assert outcome.attempted and not outcome.failed


def test_the_reference_is_current_and_every_public_name_has_an_example():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == make_reference.reference(), (
        "Run python -m docs.make_reference"
    )
    assert not [name for name, value in make_reference.public_names() if ">>>" not in value.__doc__]
