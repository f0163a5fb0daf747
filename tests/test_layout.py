"""The map of the code holds: imports point one way, and private attributes stay where they belong."""

import ast
import graphlib
import re

import pytest
from support import ROOT

#: Each part imports only itself and those before it.
ORDER = [
    *("nib_tfp." + name for name in ["arguments", "messages", "capacity", "certificates", "divergence", "moments"]),
    *("nib_tfp." + name for name in ["distributions", "backend", "graph", "batches", "likelihoods", "metrics"]),
    *("nib_tfp." + name for name in ["layers.noise", "layers.planning", "layers", "draws", "tables", "accounting"]),
    *(
        "nib_tfp." + name
        for name in ["fitting", "storage.atomic", "storage.checkpoints", "loop", "uncertainty", "vae", "convert"]
    ),
    *("nib_tfp." + name for name in ["folds", "storage", "coding", "bounds", "tuning"]),
    *("nib_tfp.tables." + name for name in ["encoding", "problem", "frames", "estimators"]),
    *("nib_tfp." + name for name in ["free_energy.theory", "free_energy.targets", "free_energy.estimation"]),
    *["nib_tfp.free_energy.search", "nib_tfp.free_energy", "nib_tfp", "models"],
    *["train.data", "train.run", "train.jobs", "train.plots", "train"],
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("nib_tfp", "models", "train")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def nodes(module):
    return ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8")))


def imports(module):
    for node in nodes(module):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            yield prefix + alias.name if prefix + alias.name in FILES or not prefix else node.module


def rank(module):
    return ORDER.index(max((part for part in ORDER if f"{module}.".startswith(f"{part}.")), key=len))


def test_imports_point_one_way():
    graph = {module: [name for name in imports(module) if name in FILES] for module in FILES}
    assert not [(module, name) for module in graph for name in graph[module] if rank(name) > rank(module)]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("home", "private"),
    [("nib_tfp.graph", r"keras\.src"), ("nib_tfp.backend", r"tensorflow\.(python|compiler)")],
)
def test_private_modules_have_one_home(home, private):
    assert not [m for m in FILES if not m.startswith(home) for name in imports(m) if re.match(private, name)]


def test_private_attributes_are_read_only_by_their_owners():
    sources = " ".join(path.read_text(encoding="utf-8") for path in FILES.values())
    ours = {*re.findall(r"(?:def |self\.|^\s+)(_\w+)", sources, re.M)}
    allowed = {"_replace", "_is_gcs_disabled"}  # A named tuple's public method, and the switch that TFDS lacks.
    found = [
        (module, node.attr)
        for module in FILES
        if not module.startswith(("nib_tfp.graph", "nib_tfp.backend"))
        for node in nodes(module)
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*|__internal__", node.attr)
    ]
    assert not [(module, name) for module, name in found if name not in ours | allowed]


def test_the_map_fits_a_screen_and_names_every_part():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    assert len(page.splitlines()) <= 50
    assert not [part for part in ORDER if part.count(".") == 1 and part.partition(".")[2] not in page]
