"""A model's files: its config, its tokenizer and its tensors. Only the last load torch."""

import glob
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from sapwood.models.config_files import one_spelling, read_json, read_optional_json
from sapwood.models.gguf import configs as gguf_configs
from sapwood.models.gguf.files import GgufFiles, find_files, names_gguf, pinned_files, read_model
from sapwood.models.gguf.header import GgufHeader
from sapwood.models.hub import Snapshot, download
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from torch import Tensor

TOKENIZER_FILES = [
    "config.json",
    "tokenizer*.json",
    "*.model",
    "*.tok.json",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
]
_MODELOPT_FILE = "hf_quant_config.json"


class TokenizerFiles(NamedTuple):
    source: Path  # the folder, or the one file that was named
    folder: Path
    config: dict[str, Any]  # tokenizer_config.json, with what some keep in files beside it


@dataclass(frozen=True)
class Checkpoint:
    """`name` is a folder, a hub id with any GGUF tag, or a file: a GGUF model, or a tokenizer."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    commit: str | None = None  # of a hub model, once it is pinned. It outranks `revision`.
    load_format: str = "auto"
    overrides: str = "{}"  # of config.json, as JSON
    mmproj: str = "auto"  # a GGUF model's vision tower
    snapshot: Snapshot | None = None  # of that commit

    @classmethod
    def of(cls, settings: ModelSettings, name: str | None = None) -> Self:
        """By default the model's. --revision and the overrides are of that one, and of no other."""
        name = name or settings.model_path
        is_model = name == settings.model_path
        revision, load_format = settings.revision if is_model else None, settings.load_format
        if name == settings.speculative_draft_model_path and not is_model:
            revision = settings.speculative_draft_model_revision
            load_format = settings.speculative_draft_load_format or load_format
        listed = (Snapshot(Path(x), files) for own, x, files in settings.listings if own == name)
        commit = dict(settings.commits).get(name)
        return cls(
            name,
            revision,
            settings.download_dir,
            commit,
            load_format,
            settings.json_model_override_args if is_model else "{}",
            settings.mmproj if is_model else "none",
            next((each for each in listed if each.folder.name == commit), None),
        )

    @property
    def path(self) -> Path:
        """Nothing is there if it is on the hub."""
        return Path(self.name).expanduser()

    @property
    def is_gguf(self) -> bool:
        return names_gguf(self.name)

    def gguf_header(self) -> GgufHeader:
        return read_model(self._gguf_files())

    def pinned(self, patterns: Sequence[str] = ("config.json",)) -> Self:
        """With the commit that its revision leads to now, if it is on the hub and has none yet."""
        if self.commit or self.path.exists():
            return self
        # By its name, so that the cache knows where that leads once there is no network.
        if self.is_gguf:
            return replace(self, commit=self._gguf_files().commit)
        snapshot = self._download(patterns)
        return replace(self, commit=snapshot.folder.name, snapshot=snapshot)

    def fetch(self, patterns: Sequence[str]) -> Path:
        """A folder that holds its files that match. A pattern that matches nothing is no error.

        Nothing beside a GGUF file counts, so that file stands for a folder that holds none.
        """
        if self.is_gguf:
            return self.weight_files()[0]
        if self.path.is_dir():
            return self.path
        if self.snapshot and self.snapshot.holds(patterns):
            return self.snapshot.folder
        return self._download(patterns).folder

    def _download(self, patterns: Sequence[str]) -> Snapshot:
        if "://" in self.name:
            raise StartupError(f"{self.name} is a URL: give a hub id, such as Qwen/Qwen3-8B")
        if ":" in self.name and not self.path.exists():
            if (folder := Path(self.name.rpartition(":")[0]).expanduser()).is_dir():
                raise StartupError(f"{folder} is a folder, which takes no tag: give a file in it")
            raise StartupError(
                f"{self.name} names a model of Ollama's library, which is not read: give a GGUF "
                "file, or its hub id and tag, such as Qwen/Qwen3-8B-GGUF:Q4_K_M"
            )
        if self.path.exists():
            raise StartupError(f"{self.name} is a file: give the folder that holds it")
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise StartupError(f"the folder {self.name} does not exist")
        return download(self.name, patterns, self.commit or self.revision, self.download_dir)

    def configs(self, *, for_transformers: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        """config.json with the overrides, and generation_config.json.

        Some of transformers' models read the spellings of rope differently, so for it the file
        keeps its own, unless an override must be merged with it.
        """
        if self.is_gguf:
            return self._gguf_configs(for_transformers)
        folder = self.fetch(["config.json", "generation_config.json", _MODELOPT_FILE])
        if not (folder / "config.json").is_file():
            raise StartupError(
                f"{self.name} has no config.json: give a model in the transformers format or, for "
                "GGUF files on the hub, add a tag such as :Q4_K_M"
            )
        written, overrides = read_json(folder / "config.json"), json.loads(self.overrides)
        own, given = written.get("text_config"), overrides.get("text_config")
        if isinstance(own, dict) and isinstance(given, dict):
            overrides["text_config"] = own | given
        if not for_transformers:
            written = _with_modelopt(written, read_optional_json(folder / _MODELOPT_FILE))
        if for_transformers and not any(key.startswith("rope_") for key in overrides):
            raw = written | overrides
        else:
            raw = one_spelling(written) | one_spelling(overrides)
        return raw, read_optional_json(folder / "generation_config.json")

    def tokenizer_files(self) -> TokenizerFiles:
        if self.is_gguf:
            file = self.weight_files()[0]
            return TokenizerFiles(file, file, gguf_configs.tokenizer_config(self.gguf_header()))
        is_file = self.path.is_file()
        folder = self.path.absolute().parent if is_file else self.fetch(TOKENIZER_FILES)
        added, special, config = (
            read_optional_json(folder / f"{name}.json")
            for name in ("added_tokens", "special_tokens_map", "tokenizer_config")
        )
        listed = {id_: {"content": text, "normalized": False} for text, id_ in added.items()}
        config = {"added_tokens_decoder": listed} | special | config
        return TokenizerFiles(self.path if is_file else folder, folder, config)

    def tensors(self, wanted: Callable[[str], object] = bool) -> dict[str, "Tensor"]:
        """Those whose names are `wanted`. They are mapped from disk, and read only when used."""
        from sapwood.models.gguf.tensors import open_gguf
        from sapwood.models.tensors import open_tensors

        if self.is_gguf:
            return open_gguf(self.gguf_header(), wanted)
        return open_tensors(self.weight_files(), wanted)

    def module_tensors(self, module: str) -> dict[str, "Tensor"]:
        """Those in a subfolder of sentence-transformers', each named after it."""
        from sapwood.models.tensors import open_tensors

        if self.is_gguf:  # which holds them among the others
            return {}
        names = ["model.safetensors", *["pytorch_model.bin"] * (self.load_format == "pt")]
        for name in (f"{module}/{each}" for each in names):
            if (file := self._fetch_files(name) / name).is_file():
                return {f"{module}.{key}": x for key, x in open_tensors([file]).items()}
        raise StartupError(
            f"{self.name} lacks {module}/{names[0]}, which its modules.json calls for: "
            "--load-format pt also reads pytorch_model.bin"
        )

    def stamp(self) -> str:
        """Changes when a folder's weights are written again. Logs beside them do not count."""
        files = sorted(each for kind in ("*.safetensors", "*.bin") for each in self.path.glob(kind))
        if self.is_gguf and self.path.exists():
            files = self.weight_files()
        marks = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(repr(marks).encode()).hexdigest()

    def weight_files(self) -> list[Path]:
        """Downloads one set of weights, and none of the other formats that the hub may hold."""
        if self.is_gguf:
            return self._gguf_files().paths
        whole = "pytorch_model.bin" if self.load_format == "pt" else "model.safetensors"
        index = f"{whole}.index.json"
        folder = self._fetch_files(whole, index)
        if (folder / whole).is_file():
            return [folder / whole]
        if not (folder / index).is_file():
            raise StartupError(
                f"{self.name} has neither {whole} nor {index}: load_format can be "
                "safetensors, or pt for pytorch_model.bin. At the start that is --load-format, "
                "which can also be dummy, for random weights"
            )
        shards = _shard_names(folder / index)
        folder = self._fetch_files(*shards)
        for shard in shards:
            if not (folder / shard).is_file():
                raise StartupError(f"{self.name} lacks {shard}, which {index} lists")
        return [folder / shard for shard in shards]

    def _gguf_files(self) -> GgufFiles:
        find = pinned_files if self.commit else find_files
        return find(self.name, self.commit or self.revision, self.download_dir, self.mmproj)

    def _gguf_configs(self, for_transformers: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        if for_transformers:
            raise StartupError(
                f"{self.name} is a GGUF model, which transformers' code does not run here: "
                "give its original repository"
            )
        header, overrides = self.gguf_header(), one_spelling(json.loads(self.overrides))
        raw = gguf_configs.model_config(header)
        for key in "text_config", "image_processor":
            if isinstance(overrides.get(key), dict):
                overrides[key] = raw.get(key, {}) | overrides[key]
        return raw | overrides, gguf_configs.generation_config(header)

    def _fetch_files(self, *names: str) -> Path:
        return self.fetch([glob.escape(name) for name in names])


def _with_modelopt(config: dict[str, Any], file: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt describes a checkpoint in a file of its own, and lately in config.json too."""
    stated, described = config.get("quantization_config") or {}, file.get("quantization")
    if not isinstance(stated, dict) or not isinstance(described, dict):
        return config
    if not described.get("quant_algo") or "modelopt" not in str(
        stated.get("quant_method", "modelopt")
    ):
        return config
    return config | {"quantization_config": {"quant_method": "modelopt"} | described | stated}


def _shard_names(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in files.values()
    ):
        raise StartupError(f"the weight_map in {index} must map tensors to files in its folder")
    return sorted(set(files.values()))
