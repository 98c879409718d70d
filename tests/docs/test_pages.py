"""What can be checked of the manual without a model. tests/server/test_snippets.py runs it."""

import ast
import importlib.util
import json
import re

import pytest
import yaml

from sapwood.cli.flags import settings_from_args
from sapwood.cli.main import parse
from sapwood.cli.several import models_from_args
from tests.manual import PAGES, ROOT, blocks_of, commands_of, prose_of, sapwood_arguments

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def check_arguments(arguments):
    _, args = parse(arguments)
    if "config" not in args:  # a command that takes no settings
        return None
    args.config = None  # the file is the reader's own
    args.model = args.model or (None if args.model_path else "named in that file, or by --url")
    return settings_from_args(args)


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`.*?`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@every_page
def test_blocks_parse_and_name_what_exists(page, tmp_path):
    for block in blocks_of(page):
        if block.language == "python":
            for node in ast.walk(ast.parse(block.text)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("sapwood"):
                    exec(ast.unparse(node), {})
        elif block.language == "json":
            for value in re.split(r"\n(?=\{)", block.text):
                json.loads(value)
        elif block.language == "yaml" and "sapwood serve --config" in block.text:
            (tmp_path / "config.yaml").write_text(block.text)
            models_from_args(parse(["serve", "--config", str(tmp_path / "config.yaml")])[1])
        elif block.language == "sh":
            for command in commands_of(block):
                if arguments := sapwood_arguments(command):
                    check_arguments(arguments)
                for script in re.findall(r"^python (\S+\.py)", command):
                    assert (ROOT / script).exists()


def test_the_public_page_lists_what_is_exported():
    listed = {}
    page = (ROOT / "docs" / "public.md").read_text()
    for module, names in re.findall(r"(?m)^\| `(sapwood[\w.]*)` \| (.*?) \|", page):
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    assert "sapwood" in listed
    for name, names in listed.items():
        if name == "sapwood.cluster" and not importlib.util.find_spec("ray"):
            continue
        module = importlib.import_module(name)
        assert all(hasattr(module, each) for each in names), name
        assert names == set(getattr(module, "__all__", names)), name


def test_the_container_starts_a_server_where_the_cluster_looks_for_it():
    dockerfile = (ROOT / "Dockerfile").read_text()
    program, *arguments = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", dockerfile)[1])
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = check_arguments(arguments + container["args"])
    assert (program, settings.host) == ("sapwood", "0.0.0.0")
    assert settings.port == container["ports"][0]["containerPort"]
    assert settings.shutdown_timeout < pod["terminationGracePeriodSeconds"]
