"""Imports run downwards, and never in a circle."""

import ast
import re

import pytest

from tests import runs

ABOVE = ("maskwork.tasks", "maskwork.jobs", "maskwork.commands", "maskwork.cli")


def imports_in(path):
    return imports_of(ast.parse(path.read_text()))


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("config", ("maskwork.core", "maskwork.datasets", *ABOVE)),
        ("core", ("maskwork.datasets", *ABOVE)),
        ("datasets", ("maskwork.core", *ABOVE)),
        ("tasks", ABOVE[1:]),
        ("jobs", ABOVE[2:]),
        ("commands", ABOVE[3:]),
        ("", ("poptorch", "popdist")),
    ],
)
def test_the_layers_keep_apart(folder, forbidden):
    files = [path for path in (runs.ROOT / "maskwork" / folder).rglob("*.py") if folder or path.parent.name != "ipu"]
    assert (
        files and [(path.name, name) for path in files for name in imports_in(path) if name.startswith(forbidden)] == []
    )


VERSION = re.compile(r"^(format_)?version$|^(?!TORCH)(\w+_)?VERSION$")
DOORS = {  # the files that read or write a stored format
    "config/loading/layers.py",
    "core/run/run_folder.py",
    "core/weights/model_file.py",
    "datasets/sources/containers/archives/contents.py",
    "datasets/sources/containers/index.py",
    "datasets/sources/index_file.py",
    "datasets/sources/packs/reader.py",
    "datasets/sources/packs/writer.py",
    "datasets/sources/links/prints.py",
    "datasets/sources/splitting/manifest.py",
    "jobs/prepare/data.py",
    "jobs/training_record.py",
}


def names_a_version(source):
    """As a key, a constant, or the attribute of a format. `--version`, torch's own and LabelMe's are other things."""
    source = source.replace('"version": _LABELME', "0: 0")
    tree = ast.parse(source.replace('action="version"', "action=0").replace("torch.version", "torch"))
    words = [getattr(node, field, None) for node in ast.walk(tree) for field in ("value", "attr")]
    words += [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id.isupper()]
    return any(isinstance(word, str) and VERSION.match(word) for word in words)


def test_only_upgrade_knows_the_version_of_a_format():
    root = runs.ROOT / "maskwork"
    files = {str(path.relative_to(root)): path for path in root.rglob("*.py") if "upgrade" not in path.parts[-3:]}
    importers = {name for name, path in files.items() if any("maskwork.upgrade" in one for one in imports_in(path))}
    assert importers == DOORS
    assert [name for name, path in files.items() if names_a_version(path.read_text())] == []
    assert all(map(names_a_version, ['record["format_version"] < 3', "PACK.version > 2", "FORMAT_VERSION = 1"]))


def circles(root):
    """Imports within functions count too. Those that only a type checker makes do not."""
    files = {
        ".".join(p.relative_to(root.parent).with_suffix("").parts).replace(".__init__", ""): p
        for p in root.rglob("*.py")
    }
    graph = {}
    for name, path in files.items():
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if "TYPE_CHECKING" not in ast.dump(getattr(node, "test", ast.Pass()))]
        graph[name] = {one if one in files else one.rpartition(".")[0] for one in imports_of(tree)} & files.keys() - {
            name
        }
    while True:  # what imports nothing that is left, or is imported by nothing, is on no circle
        imported = set().union(*graph.values())
        left = {name: others & graph.keys() for name, others in graph.items() if others and name in imported}
        if left == graph:
            return sorted(graph)
        graph = left


def test_no_imports_go_round_in_a_circle(tmp_path):
    assert circles(runs.ROOT / "maskwork") == []
    (tmp_path / "toy").mkdir()
    for name, text in {"a": "from toy.b import x", "b": "def x():\n    from toy import a", "c": "import toy.a"}.items():
        (tmp_path / f"toy/{name}.py").write_text(text)
    assert circles(tmp_path / "toy") == ["toy.a", "toy.b"]
