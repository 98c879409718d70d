"""An `mmproj` file holds a vision tower. This gives the config of the model that has one."""

from collections.abc import Callable
from typing import Any

from sapwood.models.gguf.architectures import Fields
from sapwood.models.gguf.header import GgufHeader
from sapwood.models.gguf.metadata import GgufMetadata
from sapwood.protocol.errors import StartupError

# Of its tensors' names. The last are for sound.
TOWER_STARTS = ("v.", "mm.", "model.image_newline", "a.")
_LAST_MATRICES = ("mm.2.weight", "mm.model.fc.weight", "mm.input_projection.weight")
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN3 = {"qwen3vl": "Qwen3VL", "qwen3vlmoe": "Qwen3VLMoe", "qwen35": "Qwen3_5"}
_QWEN3 |= {"qwen35moe": "Qwen3_5Moe"}


class _Projector:
    def __init__(self, model: GgufMetadata) -> None:
        self.model = model
        self.get = GgufMetadata(model.header, "clip.vision").get
        self.width: int = self.get("embedding_length")
        self.vocabulary: list[str] = model.header.metadata["tokenizer.ggml.tokens"]

    @property
    def inner(self) -> int:
        """Early files have the names of the MLP's two matrices swapped, and its width wrong."""
        return max(self.model.shape("v.blk.0.ffn_up.weight"))

    def whole(self, key: str, default: Any = None) -> Any:
        """Any of the file's keys, and all of a list."""
        return self.model.header.metadata.get(f"clip.{key}", default)

    def ids(self, **tokens: str) -> Fields:
        if lacking := [token for token in tokens.values() if token not in self.vocabulary]:
            raise StartupError(
                f"--mmproj: the model's vocabulary lacks {lacking[0]}, so the projector is another "
                "model's: give its own, or none"
            )
        return {key: self.vocabulary.index(token) for key, token in tokens.items()}

    def pixels(self, **own: Any) -> Fields:
        return {key: self.whole(f"vision.{key}") for key in ("image_mean", "image_std")} | own

    def siglip(self) -> Fields:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.get("block_count"),
            "num_attention_heads": self.get("attention.head_count"),
            "image_size": self.get("image_size"),
            "patch_size": self.get("patch_size"),
            "layer_norm_eps": self.get("attention.layer_norm_epsilon"),
        }

    def qwen(self, family: str, pixels: tuple[int, int], **own: Any) -> Fields:
        """`pixels` are the published models' least and most, which few files hold."""
        vit = {
            "depth": self.get("block_count"),
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_heads": self.get("attention.head_count"),
            "patch_size": self.get("patch_size"),
            "spatial_merge_size": self.get("spatial_merge_size", 2),
        }
        least, most = (
            self.get("image_min_pixels", pixels[0]),
            self.get("image_max_pixels", pixels[1]),
        )
        return self.ids(**_QWEN_TOKENS) | {
            "family": family,
            "vision_config": vit | own,
            "image_processor": self.pixels(min_pixels=least, max_pixels=most),
        }


def _gemma3(file: _Projector) -> Fields:
    side = file.get("image_size") // file.get("patch_size") // file.get("projector.scale_factor", 4)
    return file.ids(boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>") | {
        "family": "Gemma3",
        "vision_config": file.siglip(),
        "mm_tokens_per_image": side**2,
        "image_processor": file.pixels(),
    }


def _gemma4(file: _Projector) -> Fields:
    model, heads = file.model, file.get("attention.head_count")
    vit = file.siglip() | {
        "num_key_value_heads": heads,
        "head_dim": model.rows("v.blk.0.attn_q") // heads,
        "rms_norm_eps": file.get("attention.layer_norm_epsilon"),
        "position_embedding_size": model.rows("v.position_embd"),
        "use_clipped_linears": model.has("v.blk.0.attn_q.input_min"),
        "standardize": model.has("v.std_bias"),
    }
    # The file does not say, but in the published models an image attends both ways if so.
    is_large = not model.has("per_layer_token_embd.weight")
    text = {"use_bidirectional_attention": "vision" if is_large else None}
    return {"family": "Gemma4", "vision_config": vit, "text_config": text}


def _gemma4_unified(file: _Projector) -> Fields:
    vit = {
        "patch_size": file.get("patch_size"),
        "rms_norm_eps": file.get("attention.layer_norm_epsilon"),
        "mm_embed_dim": file.width,
        "mm_posemb_size": file.model.rows("v.position_embd"),
    }
    return {"family": "Gemma4Unified", "vision_config": vit}


def _llava(file: _Projector) -> Fields:
    """The file holds only the layers up to those whose features are taken."""
    model, side = file.model, file.get("image_size")
    is_clip, sizes = model.has("v.class_embd"), file.whole("vision.image_grid_pinpoints", [])
    vit = file.siglip() | {"model_type": "clip" if is_clip else "siglip"}
    aspect = file.get("image_aspect_ratio", "anyres" if sizes else "pad")
    edges = {"shortest_edge": side} if is_clip else {"height": side, "width": side}
    fields = {
        "family": "LlavaNext" if sizes else "Llava",
        "text_config": {"model_type": model.architecture},
        "vision_config": vit | ({"hidden_act": "gelu"} if file.whole("use_gelu") else {}),
        "vision_feature_layer": file.whole("vision.feature_layer", file.get("block_count")),
        "vision_feature_select_strategy": "default" if is_clip else "full",
        "multimodal_projector_bias": model.has("mm.0.bias"),
        "image_grid_pinpoints": list(zip(sizes[1::2], sizes[::2], strict=True)),
        "image_processor": file.pixels(size=edges, do_pad=aspect == "pad"),
        "image_token_index": [*file.vocabulary, "<image>"].index("<image>"),
        "image_text": "<image>",
    }
    if is_clip or not sizes or model.architecture != "qwen2":
        return fields
    fields["family"] = "LlavaOnevision"
    if aspect != "anyres":
        fields["vision_aspect_ratio"] = aspect
    if "<video>" not in file.vocabulary:
        return fields
    return fields | file.ids(video_token_index="<video>") | {"image_text": None}


def _idefics3(file: _Projector) -> Fields:
    tile = file.get("image_size")
    edges = {"size": file.get("preproc_image_size", 4 * tile), "max_image_size": tile}
    return file.ids(image_token_id="<image>") | {
        "family": "Idefics3",
        "vision_config": file.siglip(),
        "scale_factor": file.get("projector.scale_factor"),
        "image_processor": file.pixels(**{key: {"longest_edge": x} for key, x in edges.items()}),
    }


def _qwen2_5(file: _Projector) -> Fields:
    period = file.get("n_wa_pattern")
    return file.qwen(
        "Qwen2_5_VL",
        (56 * 56, 16384 * 28 * 28),
        window_size=file.get("window_size", 112),
        fullatt_block_indexes=list(range(period - 1, file.get("block_count"), period)),
        tokens_per_second=2,
    )


def _qwen3(file: _Projector) -> Fields:
    model, layers = file.model, range(file.get("block_count"))
    return file.qwen(
        _QWEN3[model.architecture],
        (1 << 16, 1 << 24),
        num_position_embeddings=model.rows("v.position_embd"),
        deepstack_visual_indexes=[i for i in layers if model.has(f"v.deepstack.{i}.fc1.weight")],
    )


# By projector type: how it is read, and the architectures that it goes with.
_PROJECTORS: dict[str, tuple[Callable[[_Projector], Fields], tuple[str, ...]]] = {
    "gemma3": (_gemma3, ("gemma3",)),
    "gemma4uv": (_gemma4_unified, ("gemma4",)),
    "gemma4v": (_gemma4, ("gemma4",)),
    "idefics3": (_idefics3, ("llama",)),
    "mlp": (_llava, ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3")),
    "qwen2.5vl_merger": (_qwen2_5, ("qwen2vl",)),
    "qwen3vl_merger": (_qwen3, tuple(_QWEN3)),
}
SEEING = {name for _, names in _PROJECTORS.values() for name in names}


def projector_type(header: GgufHeader) -> str | None:
    stated = header.metadata
    name = stated.get("clip.projector_type") or stated.get("clip.vision.projector_type")
    if name in (None, "mlp") and stated.get("clip.has_llava_projector"):  # early files name none
        return "mlp_norm" if "mm.3.weight" in header.tensors else "mlp"
    return None if name is None else f"{name!s:.40}"


def is_supported(projector: GgufHeader, architecture: object) -> bool:
    _, architectures = _PROJECTORS.get(projector_type(projector) or "", (None, ()))
    return architecture in architectures


def with_tower(text: Fields, file: GgufMetadata) -> Fields:
    """The config.json of both, given that of the language model."""
    name = projector_type(file.header) or "none"
    if not is_supported(file.header, file.architecture):
        raise StartupError(
            f"--mmproj: a projector of the type {name} is not supported with {file.architecture}: "
            f"Sapwood reads {', '.join(_PROJECTORS)}, each with the model that it was made for"
        )
    width, last = text["hidden_size"], next(filter(None, map(file.shape, _LAST_MATRICES)), None)
    if last and width not in last:
        raise StartupError(
            f"--mmproj: the projector ends in a matrix of {list(last)}, and the model is {width} "
            "wide, so it is another model's: give its own, or none"
        )
    fields = _PROJECTORS[name][0](_Projector(file))
    if sections := file.header.metadata.get(f"{file.architecture}.rope.dimension_sections"):
        text = text | {"rope_scaling": text["rope_scaling"] | {"mrope_section": sections[:3]}}
    text = text | fields.get("text_config", {})
    architectures = [f"{fields.pop('family')}ForConditionalGeneration"]
    return fields | {"architectures": architectures, "text_config": text}
