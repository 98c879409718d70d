"""From a name to a model's files, by llama.cpp's rules."""

import glob
import re
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sapwood.models.gguf.header import MAGIC, GgufHeader, read_header
from sapwood.models.gguf.projectors import SEEING, is_supported, projector_type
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


class GgufFiles(NamedTuple):
    parts: list[Path]
    projector: Path | None = None  # an `mmproj` file
    commit: str | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.parts, *filter(None, [self.projector])]


def find_files(
    name: str, revision: str | None, download_dir: str | None, mmproj: str = "auto"
) -> GgufFiles:
    """From the hub, it downloads those of the tag and no others."""
    path, commit = Path(name).expanduser(), None
    if path.is_file():  # an `mmproj` beside it may be any model's
        folder, model, listed = path.parent, path.name, []
    elif path.is_dir():
        folder, listed = path, sorted(file.name for file in path.glob("*.gguf"))
        model = choose(name, listed, None)
    else:
        repo, tag = split_tag(name)
        if not _HUB_NAME.fullmatch(name) or repo.lower().endswith(".gguf"):
            raise StartupError(f"{name} is no file: for the hub, write owner/repo:Q4_K_M")
        model = choose(repo, listed := list_files(repo, revision, download_dir), tag)
        folder = download(
            repo, list(map(glob.escape, _splits(model))), revision, download_dir
        ).folder
        commit = folder.name
    parts = [folder / each for each in _splits(model)]
    if lacking := [file for file in parts if not file.is_file()]:
        raise StartupError(f"{lacking[0]} does not exist, and is a part of {model}")
    if mmproj != "auto":
        return GgufFiles(parts, None if mmproj == "none" else Path(mmproj).expanduser(), commit)
    architecture = str(read_header(parts[0]).metadata.get("general.architecture"))
    if architecture not in SEEING or not (projector := choose_projector(listed, model)):
        return GgufFiles(parts, None, commit)
    if commit:
        download(repo, [glob.escape(projector)], commit, download_dir)
    is_read = is_supported(read_header(folder / projector), architecture)
    return GgufFiles(parts, folder / projector if is_read else None, commit)


# What a commit holds never changes, and a start asks many times.
pinned_files = lru_cache(find_files)


def choose_projector(files: list[str], model: str) -> str | None:
    """In the model's folder or the nearest above it, that with the nearest number of bits."""

    def bits(file: str) -> int:
        number = re.search(r"\d+", _tag_of(file))
        return int(number[0]) if number else 0

    def distance(file: str) -> tuple[int, int]:
        return folders.index(PurePosixPath(file).parent), abs(bits(file) - bits(model))

    folders = list(PurePosixPath(model).parents)
    found = (x for x in files if "mmproj" in x and x.endswith(".gguf"))
    return min((x for x in found if PurePosixPath(x).parent in folders), key=distance, default=None)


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
        tags = sorted(set(map(_tag_of, models)))
        raise StartupError(f"{source} has no file for the tag {tag}: it has {', '.join(tags)}")
    return models[0]


def read_model(found: GgufFiles) -> GgufHeader:
    """The first file's metadata, and the tensors of all."""
    files = found.parts
    (metadata, own), *others = map(read_header, found.paths)
    if (count := metadata.get("split.count") or 1) != len(files):
        raise StartupError(
            f"{files[0]} is one of {count} parts, but {len(files)} were found: they must lie in "
            "one folder, with names that end as in -00001-of-00002.gguf"
        )
    if found.projector:
        if not projector_type(others[-1]):
            raise StartupError(f"--mmproj: {found.projector} holds no projector")
        metadata = metadata | {k: x for k, x in others[-1].metadata.items() if k[:5] == "clip."}
    tensors = dict(own)
    for file, header in zip(found.paths[1:], others, strict=True):
        if repeated := tensors.keys() & header.tensors.keys():
            raise StartupError(f"{min(repeated)} is in {file} and in another part too")
        tensors |= header.tensors
    return GgufHeader(metadata, tensors)


def _tag_of(file: str) -> str:
    return re.split(r"[-./]", re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file))[-1].upper()


def _splits(name: str) -> list[str]:
    if not (match := _SPLIT.fullmatch(name)) or not int(count := match["count"]):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]
