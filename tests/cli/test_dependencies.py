"""`pip install`, with its extras, brings every library that the source imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
BROUGHT_BY_OTHERS = {"triton"}  # by PyTorch's CUDA build
PACKAGES = {
    "PIL": "pillow",
    "flashinfer": "flashinfer_python",
    "google": "google_genai",
    "opentelemetry": "opentelemetry_sdk",
    "yaml": "pyyaml",
}


def test_every_imported_library_is_declared():
    imported = set()
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    offered = [each for name in extras.keys() - {"test", "lint"} for each in extras[name]]
    required = project["dependencies"] + offered
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in required}
    packages = {PACKAGES.get(name, name) for name in libraries}
    assert packages - declared == {"sapwood", *BROUGHT_BY_OTHERS}
