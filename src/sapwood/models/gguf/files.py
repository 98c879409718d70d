"""From a name to a model's files, by llama.cpp's rules."""

import glob
import re
from functools import lru_cache
from pathlib import Path, PurePosixPath

from sapwood.models.gguf.header import MAGIC, GgufHeader, read_header
from sapwood.models.hub import download, list_files
from sapwood.protocol.errors import StartupError

_HUB_NAME = re.compile(r"(?:hf\.co/|huggingface\.co/)?(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<tag>.*))?")
_SPLIT = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})\.gguf")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
_NO_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")  # in a file's name


def names_gguf(name: str) -> bool:
    """A file of that format, `owner/repo:TAG`, or a repository whose name ends in GGUF."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() != ".gguf":  # Ollama's have no suffix
        try:
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error
    if path.is_dir():
        return not (path / "config.json").exists() and any(path.glob("*.gguf"))
    on_hub = _HUB_NAME.fullmatch(name)
    return name.lower().endswith("gguf") or bool(on_hub and on_hub["tag"] is not None)


def split_tag(name: str) -> tuple[str, str | None]:
    """The hub id, and any tag."""
    match = _HUB_NAME.fullmatch(name)
    return (match["repo"], match["tag"]) if match else (name, None)


def local_files(path: Path) -> list[Path]:
    """Of a folder's models, the usual one."""
    if path.is_dir():
        path /= choose(str(path), sorted(file.name for file in path.glob("*.gguf")), None)
    files = [path.with_name(name) for name in _splits(path.name)]
    if lacking := [file for file in files if not file.is_file()]:
        raise StartupError(f"{lacking[0]} does not exist, and is a part of {path.name}")
    return files


def hub_files(name: str, revision: str | None, download_dir: str | None) -> tuple[str, list[Path]]:
    """Downloads those of the tag, and no others. Returns the commit too."""
    repo, tag = split_tag(name)
    if not _HUB_NAME.fullmatch(name) or repo.lower().endswith(".gguf"):
        raise StartupError(f"the file {name} does not exist: on the hub, give owner/repo:Q4_K_M")
    names = _splits(choose(repo, list_files(repo, revision, download_dir), tag))
    folder = download(repo, [glob.escape(each) for each in names], revision, download_dir)
    if lacking := [each for each in names if not (folder / each).is_file()]:
        raise StartupError(f"{repo} lacks {lacking[0]}, or it is not fully cached")
    return folder.name, [folder / each for each in names]


# What a commit holds never changes, and a start asks many times.
pinned_files = lru_cache(hub_files)


def choose(source: str, files: list[str], tag: str | None) -> str:
    """The first with the tag as a whole word, in any case. A tag may also be a file's name."""
    models = [
        file
        for file in files
        if file.endswith(".gguf")
        and not any(mark in PurePosixPath(file).name for mark in _NO_MODELS)
        and _splits(file)[0] == file
    ]
    if tag in files:
        return tag
    is_usual = tag in (None, "", "latest")
    for each in _USUAL_TAGS if is_usual else [str(tag)]:
        pattern = re.compile(rf"(^|[-./]){re.escape(each)}[-.]", re.IGNORECASE)
        if found := next(filter(pattern.search, models), None):
            return found
    if not models:
        raise StartupError(f"{source} holds no GGUF model: for other weights, leave out the tag")
    if not is_usual:
        stems = (re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file) for file in models)
        tags = sorted({re.split(r"[-./]", stem)[-1].upper() for stem in stems})
        raise StartupError(f"{source} has no file for the tag {tag}: it has {', '.join(tags)}")
    return models[0]


def read_model(files: list[Path]) -> GgufHeader:
    """The first file's metadata, and the tensors of all."""
    (metadata, own), *others = map(read_header, files)
    if (count := metadata.get("split.count") or 1) != len(files):
        raise StartupError(
            f"{files[0]} is one of {count} parts, but {len(files)} were found: they must lie in "
            "one folder, with names that end as in -00001-of-00002.gguf"
        )
    tensors = dict(own)
    for file, header in zip(files[1:], others, strict=True):
        if repeated := tensors.keys() & header.tensors.keys():
            raise StartupError(f"{min(repeated)} is in {file} and in another part too")
        tensors |= header.tensors
    return GgufHeader(metadata, tensors)


def _splits(name: str) -> list[str]:
    if not (match := _SPLIT.fullmatch(name)) or not int(count := match["count"]):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]
