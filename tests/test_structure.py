import ast
import graphlib
import inspect
from pathlib import Path

import markov_l2o as ml

ROOT = Path(ml.__file__).parent
LAYERS = [
    "bounds utils",
    "interface constraints penalties stop",
    "engine",
    "process",
    "certificates claims",
    "inference guides objectives",
    "algorithms problems",
    "api plot solution solver solving storage timing",
    "cli __main__ __init__",
]


def imports():
    """For each module, as a tuple of names, the modules of ours that it imports, inside functions too."""
    found = {}
    for path in ROOT.rglob("*.py"):
        module = path.relative_to(ROOT).with_suffix("").parts
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) and node.level else ():
                base = (*module[: len(module) - node.level], *filter(None, (node.module or "").split(".")))
                options = [(*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")]
                found[module].add(next(o for o in options if o and ROOT.joinpath(*o).with_suffix(".py").exists()))
    return found


def test_imports_point_down_the_layers_and_make_no_circle():
    rank, graph = {name: i for i, names in enumerate(LAYERS) for name in names.split()}, imports()
    assert all(rank[target[0]] <= rank[module[0]] for module, targets in graph.items() for target in targets)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def public_names():
    for name in ml.__all__:
        yield name, (thing := getattr(ml, name))
        if inspect.ismodule(thing):
            yield from ((f"{name}.{part}", getattr(thing, part)) for part in thing.__all__)
        elif inspect.isclass(thing):
            members = {part: getattr(thing, part) for part in vars(thing) if not part.startswith("_")}
            yield from (
                (f"{name}.{part}", m) for part, m in members.items() if inspect.isroutine(m) or type(m) is property
            )


def test_every_public_name_has_a_docstring_of_its_own():
    def has_own(thing):
        text = inspect.getdoc(thing) if inspect.isroutine(thing) else thing.__doc__  # An override may inherit it.
        return text and text != type(thing).__doc__ and not text.startswith(f"{getattr(thing, '__name__', '')}(")

    assert [name for name, thing in public_names() if not isinstance(thing, tuple) and not has_own(thing)] == []
