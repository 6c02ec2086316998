import ast
from pathlib import Path

import markov_l2o as ml

LAYERS = [
    "bounds",
    "digests errors files isolation labels precision progress reach trees",
    "algorithm instances oracle penalties problem rows seen stop",
    "engine",
    "process",
    "certificates claims",
    "learning guides objectives",
    "algorithms problems",
    "api export plot solution solver storage",
    "cli __main__ __init__",
]


def test_imports_point_down_the_layers():
    rank = {name: i for i, names in enumerate(LAYERS) for name in names.split()}
    root = Path(ml.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]
                assert all(rank[target] <= rank[parts[0]] for target in targets), path


def test_every_public_name_resolves():
    assert all(getattr(ml, name) is not None for name in ml.__all__)
