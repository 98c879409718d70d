"""What can be checked of the manual without a model. tests/server/test_snippets.py runs it."""

import ast
import importlib.util
import json
import re
import tomllib

import pytest
import yaml

from sapwood.cli.flags import settings_from_args
from sapwood.cli.main import parse
from sapwood.cli.several import models_from_args
from sapwood.protocol.settings import options
from sapwood.protocol.settings.habits import HABITS
from tests.manual import EXCUSED, PAGES, ROOT, is_excused, prose_of, sapwood_arguments, steps_of

FLAG = re.compile(r"--[a-z][a-z0-9-]+")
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`.*?`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose_of(PAGES[0])))
    assert linked == {page.name for page in PAGES[1:]}


@every_page
def test_no_table_packs_a_list_into_a_cell(page):
    for row in re.findall(r"(?m)^\|.*", prose_of(page)):
        assert max(cell.count("`") for cell in row.split(" | ")) <= 2 * 3, row


@every_page
def test_each_block_is_run_or_excused(page):
    """Python and commands run. Anything else must be a file that a later step uses."""
    steps = steps_of(page)
    assert "```" not in prose_of(page)
    for place, step in enumerate(steps):
        is_used = step.file and any(step.file in later.text for later in steps[place + 1 :])
        assert step.language in ("python", "sh") or is_used or is_excused(page, step), step.text


def test_no_excuse_is_stale():
    pages = {page.name: page for page in PAGES}
    for name, marks in EXCUSED.items():
        for mark in marks:
            assert any(mark in step.text for step in steps_of(pages[name])), (name, mark)


@every_page
def test_blocks_parse_and_name_what_exists(page, tmp_path):
    for language, text, _ in steps_of(page):
        if language == "python":
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("sapwood"):
                    exec(ast.unparse(node), {})
        elif language == "json":
            json.loads(text)
        elif language == "toml":
            tomllib.loads(text)
        elif language == "yaml" and "import_path" not in text:  # which is Ray's
            (tmp_path / "config.yaml").write_text(text)
            models_from_args(parse(["serve", "--config", str(tmp_path / "config.yaml")])[1])
        elif language == "sh":
            if arguments := sapwood_arguments(text):
                check_arguments(arguments)
            for script in re.findall(r"^python (\S+\.py)", text):
                assert (ROOT / script).exists()


def test_prose_names_flags_that_exist():
    """Ours, or other engines' that the command answers."""
    known = {flag for option in options() for flag in option.flags} | set(HABITS)
    for folder in ROOT / "src" / "sapwood" / "cli", ROOT / "src" / "sapwood" / "srt":
        known.update(*(FLAG.findall(path.read_text()) for path in folder.glob("*.py")))
    for page in PAGES:
        if page.name != "performance.md":  # which gives those of peers and benchmarks too
            named = FLAG.findall(" ".join(re.findall(r"`(--[^`]+)`", prose_of(page))))
            assert not set(named) - known, page.name


def test_troubleshooting_quotes_real_messages():
    """Each is in one file of the source, where `…` stands for what is filled in."""
    sources = [path.read_text() for path in (ROOT / "src").rglob("*.py")]
    joined = [re.sub(r'"\n *f?"', "", source) for source in sources]  # a string over several lines
    quotes = re.findall(r"(?m)^> (.*)", prose_of(ROOT / "docs" / "troubleshooting.md"))
    assert quotes
    for quote in quotes:
        parts = [re.escape(part.strip()) for part in quote.split("…") if part]
        pattern = re.compile(".*".join(parts))
        assert any(map(pattern.search, joined)), quote


def test_the_public_page_lists_what_is_exported():
    listed = {}
    page = (ROOT / "docs" / "public.md").read_text()
    for module, names in re.findall(r"(?ms)^- `(sapwood[\w.]*)`: (.*?)\n(?! )", page):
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
