"""`pip install` brings every library that the source imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
ON_A_GPU_ONLY = {"triton", "flashinfer"}  # PyTorch's CUDA build brings one; the other is an extra


def test_every_imported_library_is_declared():
    imported = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in required}
    assert libraries - declared == {"sapwood", *ON_A_GPU_ONLY}
