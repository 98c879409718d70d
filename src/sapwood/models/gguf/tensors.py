"""A file's tensors as the decoder names and shapes them, with the converter's changes undone."""

import mmap
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sapwood.kernels.blocks import BlockRows
from sapwood.models.config_files import first_line
from sapwood.models.gguf.configs import answers_yes_or_no, model_config
from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.matrix import FileMatrix
from sapwood.models.gguf.metadata import GgufMetadata
from sapwood.models.gguf.names import decoder_name
from sapwood.models.gguf.projectors import TOWER_STARTS
from sapwood.models.gguf.towers import tower_tensors
from sapwood.protocol.errors import StartupError

# A vector is read at once, and a matrix only when it is used. Either is cut by its rows.
Rows: TypeAlias = Tensor | FileMatrix
_Named: TypeAlias = dict[str, Rows]

_IN_LAYER = re.compile(r"blk\.(?P<index>\d{1,6})\.(?P<name>.+)")
_ONE_EXPERT = re.compile(r"(ffn_(?:gate|up|down))\.(\d{1,6})\.(\w+)")  # as in early Mixtrals
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_DELTA = ("qwen35", "qwen35moe", "qwen3next")
_PLUS_ONE = ("gemma", "gemma2", "gemma3", "gemma-embedding", *_DELTA)  # norms, stored less 1
_NEMOTRON = ("nemotron_h", "nemotron_h_moe")
# Those whose queries and keys the converter orders for a rope that pairs neighbours, not halves.
_PAIRED = (
    *_NEMOTRON,
    "llama",
    "granite",
    "granitemoe",
    "granitehybrid",
    "minicpm",
    "mistral3",
    "xverse",
)
_TILED = ("qwen35", "qwen35moe")  # whose files have a value head for each key head in turn
_TILED_INPUTS = (".ssm_out.weight", ".ssm_out.weight.lora_a")
_DRAFTS_APART = (*_DELTA, *_NEMOTRON)  # as `mtp`, not as a further layer
_FUSED_MLP = ("phi3", "modern-bert")
_ONE_ROW = ("shared_expert_gate.weight", "embed_token_types.weight", "score.2.weight")


def open_gguf(header: GgufHeader, wanted: Callable[[str], object] = bool) -> dict[str, Any]:
    """Those whose names are `wanted`."""
    restorer, tensors = TensorRestorer(header), dict[str, Any]()
    own_names = [name for name in header.tensors if not name.startswith(TOWER_STARTS)]
    if len(own_names) < len(header.tensors) and wanted("tower."):
        tensors |= tower_tensors(header, restorer.read_whole)
    for name in own_names:
        try:
            restored = list(restorer.restore(name))
        except (ArithmeticError, IndexError, RuntimeError) as error:
            raise StartupError(
                f"{name} is {list(header.tensors[name].shape)} in the GGUF file, which does not "
                f"fit its metadata ({first_line(error):.80}): convert it again"
            ) from error
        for own, x in restored:
            if own in tensors:
                raise StartupError(f"the GGUF file holds {own} under two names")
            if wanted(own):
                tensors[own] = x() if callable(x) else x
    return tensors


class TensorRestorer:
    def __init__(self, header: GgufHeader) -> None:
        self._file = GgufMetadata(header)
        self._architecture = self._file.architecture
        self._config = model_config(header, text_only=True)
        self._infos = header.tensors
        self._bytes = cache(_map)

    def restore(self, name: str) -> Iterator[tuple[str, Rows | Callable[[], Tensor]]]:
        """What one tensor becomes. Any that is costly to make comes as a function."""
        if name.endswith(".attn_k_b.weight") and (match := _IN_LAYER.fullmatch(name)):
            index = int(match["index"])
            own = f"{self._prefix(index)}self_attn.kv_b_proj.weight"
            yield own, lambda: self._latent_heads(index)
        elif name not in _IN_CONFIG and not name.endswith(".attn_v_b.weight"):
            for expert, member in self._members(name).items():
                for own, x in self.place(name, member, expert).items():
                    yield own, self._as_stored(own, x)

    def place(self, name: str, x: Rows, expert: int) -> _Named:
        """The rows of a tensor, or of one expert in it, under the decoder's names and in order."""
        if not (match := _IN_LAYER.fullmatch(name)):
            return {decoder_name(self._architecture, name, in_layer=False): x}
        index, inner = int(match["index"]), match["name"]
        if one := _ONE_EXPERT.fullmatch(inner):
            inner, expert = f"{one[1]}_exps.{one[3]}", int(one[2])
        placed = {}
        for piece, rows in self._pieces(index, inner, x).items():
            own = decoder_name(self._architecture, piece, in_layer=True).replace("{}", str(expert))
            placed[self._prefix(index) + own] = self._in_order(piece, rows)
        return placed

    def _input_order(self, name: str) -> Tensor | None:
        """Which of a matrix's inputs each of its columns meets, if the converter moved them."""
        if self._architecture not in _TILED or not name.endswith(_TILED_INPUTS):
            return None
        key_heads, value_heads, _, size = self._delta_shape()
        each = value_heads // key_heads
        return _dealt(self._infos[name].shape[-1], key_heads, each, size) if each > 1 else None

    def read_whole(self, name: str) -> Tensor:
        return _plain(self._read(name)).view(self._infos[name].shape)

    def _read(self, name: str) -> Rows:
        """With all but the last dimension as rows."""
        path, type, shape, start = info = self._infos[name]
        data = self._bytes(path)[start : start + info.num_bytes]
        stored = BlockRows(type, data.view(-1, type.bytes_of(shape[-1])))
        matrix = FileMatrix(stored, order=self._input_order(name))
        return matrix.decode()[0] if len(shape) == 1 else matrix

    def _prefix(self, index: int) -> str:
        draft = index - self._file.num_layers
        is_apart = draft >= 0 and self._architecture in _DRAFTS_APART
        return f"mtp.layers.{draft}." if is_apart else f"model.layers.{index}."

    def _members(self, name: str) -> dict[int, Rows]:
        """Each expert's share of a stack."""
        whole, shape = self._read(name), self._infos[name].shape
        if not name.endswith(("_exps.weight", "_exps.bias")) or isinstance(whole, Tensor):
            return {0: whole}
        if (count := shape[0]) != self._file.get("expert_count", 0):
            raise IndexError("the number of experts differs")
        if name.endswith(".bias"):
            return dict(enumerate(whole.decode()))
        size = len(whole) // count
        return {index: whole[index * size : (index + 1) * size] for index in range(count)}

    def _pieces(self, index: int, name: str, x: Rows) -> _Named:
        """Cuts what a file holds fused."""
        stem, _, suffix = name.rpartition(".")
        is_gated = self._architecture in _DELTA
        if (
            is_gated
            and stem.startswith(("attn_qkv", "ssm_"))
            and f"blk.{index}.ssm_a" in self._infos
        ):
            pieces = self._delta_pieces(stem, x)
        elif stem == "attn_qkv":
            heads = self._config["num_attention_heads"] * (1 + is_gated)
            counts = self._file.by_layer("attention.head_count_kv", heads)
            kv_heads = counts[index] if index < len(counts) else max(counts)
            size = len(x) // (heads + 2 * kv_heads)
            pieces = _cut(x, attn_q=heads * size, attn_k=kv_heads * size, attn_v=None)
        elif stem == "ffn_gate_up_exps":
            pieces = _cut(x, ffn_gate_exps=len(x) // 2, ffn_up_exps=None)
        elif stem == "ffn_up" and self._architecture in _FUSED_MLP:
            pieces = _cut(x, ffn_gate=len(x) // 2, ffn_up=None)
        else:
            return {name: x}
        return {f"{piece}.{suffix}": rows for piece, rows in pieces.items()}

    def _delta_pieces(self, stem: str, x: Rows) -> _Named:
        key_heads, value_heads, key_size, value_size = self._delta_shape()
        keys, values = key_heads * key_size, value_heads * value_size
        if stem == "attn_qkv_gate":
            return _cut(x, attn_qkv=2 * keys + values, attn_gate=None)
        if stem == "ssm_beta_alpha":
            return _cut(x, ssm_beta=value_heads, ssm_alpha=None)
        return {stem: x}

    def _in_order(self, name: str, x: Rows) -> Rows:
        """Undoes the permutations."""
        stem, config = name.removesuffix(".weight").removesuffix(".bias"), self._config
        if self._architecture in _PAIRED and stem in ("attn_q", "attn_k"):
            return x[torch.arange(len(x)).view(-1, config["head_dim"] // 2, 2).mT.flatten()]
        if self._architecture not in _TILED:
            return x
        key_heads, value_heads, key_size, value_size = self._delta_shape()
        each = value_heads // key_heads
        size = 1 if stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else value_size
        first = 2 * key_heads * key_size if stem in ("attn_qkv", "ssm_conv1d") else 0
        if (
            each == 1
            or stem in ("ssm_norm", "ssm_out")
            or not stem.startswith(("ssm_", "attn_qkv", "attn_gate"))
        ):
            return x
        moved = first + _dealt(len(x) - first, each, key_heads, size)
        return x[torch.cat([torch.arange(first), moved])]

    def _as_stored(self, name: str, x: Rows) -> Rows:
        """Undoes the changes of shape and of value. `name` is the decoder's."""
        is_recurrent = ".mamba." in name or ".linear_attn." in name
        if name.endswith((".conv1d.weight", ".conv.conv.weight")):
            return _plain(x).unsqueeze(1)
        if is_recurrent and name.endswith(".A_log"):
            return _plain(x).float().flatten().neg().log()
        if is_recurrent and name.endswith((".D", ".norm.weight")):
            return _plain(x).flatten()
        if name.endswith("norm.weight") and self._architecture in _PLUS_ONE:
            return _plain(x).float() - 1
        if name == "score.weight" and answers_yes_or_no(self._file):
            return -_plain(x).float().diff(dim=0)
        if name.endswith(_ONE_ROW) and isinstance(x, Tensor):
            return x[None]
        if self._architecture == "stablelm" and name.endswith(("q_norm.weight", "k_norm.weight")):
            return _plain(x)
        return x

    def _latent_heads(self, index: int) -> Tensor:
        """A file holds each head's matrix for keys transposed, and apart from that for values."""
        names = [f"blk.{index}.attn_{of}_b.weight" for of in "kv"]
        shapes = [self._infos[name].shape if name in self._infos else () for name in names]
        if any(len(each) != 3 for each in shapes) or shapes[0][:2] != shapes[1][::2]:
            raise StartupError(f"{' and '.join(names)} in the GGUF file do not fit each other")
        keys, values = map(self.read_whole, names)
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def _delta_shape(self) -> list[int]:
        keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        return [self._config[f"linear_{key}"] for key in keys]


def _map(path: Path) -> Tensor:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _plain(x: Rows) -> Tensor:
    return x if isinstance(x, Tensor) else x.decode()


def _cut(x: Rows, **sizes: int | None) -> _Named:
    """The last takes what is left."""
    pieces, start = {}, 0
    for name, size in sizes.items():
        pieces[name] = x[start : None if size is None else start + size]
        start += size or 0
    return pieces


def _dealt(count: int, outer: int, inner: int, size: int) -> Tensor:
    """The indices of [outer, inner, size] as [inner, outer, size]."""
    return torch.arange(count).view(outer, inner, size).transpose(0, 1).flatten()
