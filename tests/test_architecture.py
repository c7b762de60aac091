import ast
import graphlib
from pathlib import Path

import trajsampling as ts

TREES = {file.stem: ast.parse(file.read_text()) for file in Path(ts.__file__).parent.glob("*.py")}
INDEX = {
    "_arrays",
    "_table",
    "_labels",
    "_layout",
    "_places",
    "_tree",
    "_values",
    "_checks",
    "_index",
}


def imports(module, *, ours):
    found = set()
    for node in TREES[module].body:
        if isinstance(node, ast.ImportFrom) and bool(node.level) == ours:
            found |= (
                {node.module.split(".")[0]} if node.module else {alias.name for alias in node.names}
            )
        elif isinstance(node, ast.Import) and not ours:
            found |= {alias.name.split(".")[0] for alias in node.names}
    return found


def test_imports_point_one_way():
    graph = {module: imports(module, ours=True) for module in TREES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(TREES)
    assert all(
        graph[module] <= INDEX and "torchrl" not in imports(module, ours=False) for module in INDEX
    )
    assert {module for module in graph if "_buffer" in graph[module]} == {"__init__", "_audit"}
    assert not any(
        "_samplers" in graph[module] for module in ("_units", "_sequence", "_steps", "_frames")
    )


def test_only_one_module_touches_private_attributes_of_others():
    nodes = {module: list(ast.walk(tree)) for module, tree in TREES.items()}
    others = [node for module in nodes if module != "_torchrl" for node in nodes[module]]
    ours = {node.name for node in others + nodes["_torchrl"] if isinstance(node, ast.FunctionDef)}
    stores = [node for node in others if isinstance(getattr(node, "ctx", None), ast.Store)]
    ours |= {getattr(node, "attr", None) or getattr(node, "id", None) for node in stores}
    used = {node.attr for node in others if isinstance(node, ast.Attribute) and node.attr[0] == "_"}
    assert {name for name in used - ours if not name.endswith("__")} == {"_replace"}  # NamedTuple's


def test_the_public_names():
    """A name that is added here is kept for good."""
    assert " ".join(ts.__all__) == (
        "Anchors AuditReport FrameStack GeometricTrajectoryWindowSampler Goal NStep "
        "PrioritizedSampler RandomSampler ReplayBuffer SampleUnit SamplerWithoutReplacement "
        "Sequence SliceSampler SliceSamplerWithoutReplacement Trajectory TrajectoryIndex "
        "Transition Window as_windows audit last_step plot toy windowed"
    )
    assert {name for name in dir(ts) if name[0] != "_"} | {"plot"} == set(ts.__all__)
