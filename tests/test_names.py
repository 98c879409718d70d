import ast
from collections import defaultdict
from pathlib import Path

import sapwood

ROOT = Path(sapwood.__file__).parent


def test_a_class_name_means_one_thing():
    files = defaultdict(list)
    for file in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(file.relative_to(ROOT)))
    assert "Engine" in files
    clashes = {name: found for name, found in files.items() if len(found) > 1}
    assert clashes == {}
