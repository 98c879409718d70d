"""A tiny random checkpoint of each vision family, and what transformers makes of a prompt.

transformers has no model in LLaVA's original format. Those are saved from its equivalent model,
with the tensors renamed, and their layouts are put together here from that model's parts.
"""

import json
import re

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import save_file

# At its top level, transformers 5.17 demands torchvision for these classes.
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.models.variants import (
    DELTA,
    DELTA_MOE,
    FIRST_SLIDES,
    GEMMA4_LARGE,
    GEMMA4_MOE,
    GEMMA4_SMALL,
)
from tests.text import samples

TILE = 30  # five patches of 6, so that halving a side must round
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": samples.BOS,
    "eos_token_id": samples.EOS,
    "pad_token_id": 0,
}
_VIT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": TILE,
    "patch_size": 6,
}
_CLIP_SIZES = {"size": {"shortest_edge": TILE}, "crop_size": {"height": TILE, "width": TILE}}
_SIGLIP_SIZES = {"size": {"height": TILE, "width": TILE}}
_PARTS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<' + part['type'] + '>' }}"
    "{% endfor %}{% endfor %}"
)


class Oracle:
    """`media` is a list, whose entries are images or lists of frames, in the prompt's order."""

    added_tokens = ("<image>", "<video>")

    def __init__(self, folder, **options):
        self.folder, self.options = folder, options
        self.tokenizer = tokenizers.Tokenizer.from_str(samples.byte_fallback().to_str())
        self.tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        self.tokenizer.add_special_tokens(list(self.added_tokens))
        self.image_id, self.video_id = map(self.tokenizer.token_to_id, self.added_tokens[:2])
        self.text = _TEXT | {"vocab_size": self.tokenizer.get_vocab_size()}
        self.model, self.processor = self.build()
        generator = torch.Generator().manual_seed(0)
        for name, weight in self.model.eval().requires_grad_(False).named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.5 * weight[0].numel() ** -0.5, generator=generator)
            elif name.endswith("A_log"):
                weight.uniform_(-5, 0, generator=generator)
            elif not weight.any() and name.endswith("weight"):  # a norm that is stored less 1
                weight.normal_(0, 0.3, generator=generator)
            else:
                weight.normal_(0 if name.endswith(".bias") else 1, 0.3, generator=generator)
        self.save()

    def save(self):
        self.model.save_pretrained(self.folder)
        self.processor.save_pretrained(self.folder)
        self.save_tokenizer(self.tokenizer, _PARTS_TEMPLATE)

    def save_tokenizer(self, tokenizer, template):
        tokenizer.save(str(self.folder / "tokenizer.json"))
        config = samples.CONFIG | {"chat_template": template}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(config))

    def inputs(self, text, media, modality=None, output_ids=()):
        """The language model's: embeddings, and positions if they are not the usual ones."""
        features = iter(self.features(media, modality))
        rows = [
            next(features) if each in (self.image_id, self.video_id) else self.embed([each])
            for each in self.tokenizer.encode(text).ids
        ]
        return torch.cat([*rows, self.embed(output_ids)]), None

    def embed(self, token_ids):
        return self.model.get_input_embeddings()(torch.tensor(token_ids, dtype=torch.long))

    def logprobs(self, text, media, output_ids, modality=None):
        """[outputs, vocab]: the distribution from which each output was drawn."""
        embeddings, positions = self.inputs(text, media, modality, output_ids[:-1])
        logits = self.model(inputs_embeds=embeddings[None], position_ids=positions).logits
        return logits[0, -len(output_ids) :].log_softmax(1)

    def processed(self, images):
        return self.processor(images, return_tensors="pt")


class Llava(Oracle):
    def build(self):
        vit = self.options.get("vit", "clip")
        config = hf.LlavaConfig(
            text_config=self.text | {"model_type": self.options.get("text", "llama")},
            vision_config=_VIT | {"model_type": f"{vit}_vision_model"},
            image_token_index=self.image_id,
            **self.options.get("config", {}),
        )
        if vit == "siglip":
            processor = hf.SiglipImageProcessorPil(**_SIGLIP_SIZES)
        else:
            processor = hf.LlavaImageProcessorPil(**_CLIP_SIZES, do_pad="pads" in self.options)
        return hf.LlavaForConditionalGeneration(config), processor

    def features(self, media, modality):
        return self.model.model.get_image_features(**self.processed(media)).pooler_output


class LlavaNext(Llava):
    # Heights and widths, with no transpose among them.
    pinpoints = ((TILE, 2 * TILE), (2 * TILE, 2 * TILE), (3 * TILE, TILE), (2 * TILE, 3 * TILE))

    def build(self):
        pinpoints = {"image_grid_pinpoints": list(map(list, self.pinpoints))}
        config = hf.LlavaNextConfig(
            text_config=self.text | {"model_type": "mistral", "sliding_window": 32},
            vision_config=_VIT | {"model_type": "clip_vision_model"},
            image_token_index=self.image_id,
            **pinpoints,
        )
        processor = hf.LlavaNextImageProcessorPil(**_CLIP_SIZES, **pinpoints)
        return hf.LlavaNextForConditionalGeneration(config), processor


class LlavaOnevision(Oracle):
    def build(self):
        sizes = [[TILE * y, TILE * x] for x in range(1, 5) for y in range(1, 4)]
        config = hf.LlavaOnevisionConfig(
            text_config=self.text | {"model_type": "qwen2"},
            vision_config=_VIT | {"model_type": "siglip_vision_model"},
            image_token_index=self.image_id,
            video_token_index=self.video_id,
            image_grid_pinpoints=sizes,
            vision_aspect_ratio="anyres_max_4",
            **self.options.get("config", {}),
        )
        processor = hf.LlavaOnevisionImageProcessorPil(
            **_SIGLIP_SIZES, image_grid_pinpoints=sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        return hf.LlavaOnevisionForConditionalGeneration(config), processor

    def features(self, media, modality):
        images = [each for each in media if not isinstance(each, list)]
        stills = iter(self.stills(images) if images else ())
        return [self.video(each) if isinstance(each, list) else next(stills) for each in media]

    def stills(self, images):
        return self.model.model.get_image_features(**self.processed([images])).pooler_output

    def video(self, frames):
        pixels = hf.SiglipImageProcessorPil(**_SIGLIP_SIZES)(frames, return_tensors="pt")
        return self.halved(pixels.pixel_values)

    def halved(self, pixels):
        """With a newline after the last frame, which some releases add only in `forward`."""
        features = self.model.model.get_video_features(pixels[None]).pooler_output[0]
        return torch.cat([features[: 9 * len(pixels)], self.model.model.image_newline[None]])


class Original:
    """Saves in the original format, with a tokenizer and embeddings that lack the placeholder."""

    def save(self):
        vocab_size, vit = self.image_id, self.model.config.vision_config
        self.model.lm_head = torch.nn.Linear(64, vocab_size, bias=False).requires_grad_(False)
        self.model.lm_head.weight.normal_(0, 0.2, generator=torch.Generator().manual_seed(1))
        prefix = "model.vision_tower.vision_tower."
        names = {
            r"model\.language_model\.": "model.",
            r"model\.vision_tower\.(vision_model\.)?": f"{prefix}vision_model.",
            r"model\.multi_modal_projector\.linear_1": f"{self.projector}.0",
            r"model\.multi_modal_projector\.linear_2": f"{self.projector}.2",
        }
        tensors = {}
        for name, tensor in self.model.state_dict().items():
            for old, new in names.items():
                name = re.sub(f"^{old}", new, name)
            tensors[name] = tensor[:vocab_size] if "embed_tokens" in name else tensor

        # The tower's own files differ from the checkpoint's copy, wherever it has one.
        (tower := self.folder / "tower").mkdir()
        own = {name.removeprefix(prefix): x for name, x in tensors.items() if prefix in name}
        for name in own:
            if self.options.get("stores", "") in name:
                own[name] = torch.zeros_like(own[name])
            else:
                del tensors[prefix + name]
        save_file(own | {"text_model.unused": torch.zeros(1)}, tower / "model.safetensors")
        save_file(tensors, self.folder / "model.safetensors")
        own_config = {key: value for key, value in vit.to_dict().items() if key != "model_type"}
        whole = {"model_type": vit.model_type.split("_")[0], "vision_config": own_config}
        (tower / "config.json").write_text(json.dumps(whole))
        self.processor.save_pretrained(tower)

        config = self.model.config.text_config.to_dict() | {
            "model_type": "llava",
            "vocab_size": vocab_size,
            "mm_vision_tower": "tower",
            "mm_vision_select_layer": -2,
        }
        (self.folder / "config.json").write_text(json.dumps(config | self.stated()))
        plain = tokenizers.Tokenizer.from_str(samples.byte_fallback().to_str())
        plain.normalizer = self.tokenizer.normalizer
        self.save_tokenizer(
            plain, "{{ bos_token }}{% for x in messages %}{{ x.content }}{% endfor %}"
        )

    projector = "model.mm_projector"

    def patches(self, pixels):
        """[tiles, patches, hidden] from a CLIP tower."""
        states = self.model.model.vision_tower(pixels, output_hidden_states=True).hidden_states
        return states[-2][:, 1:]


class OriginalLlama(Original, Llava):
    def stated(self):
        aspect = "pad" if "pads" in self.options else "square"
        return {"architectures": ["LlavaLlamaForCausalLM"], "image_aspect_ratio": aspect}


class OriginalMistral(Original, LlavaNext):
    def stated(self):
        return {
            "architectures": ["LlavaMistralForCausalLM"],
            "image_aspect_ratio": "anyres",
            "image_grid_pinpoints": [(width, height) for height, width in self.pinpoints],
            "mm_patch_merge_type": self.options["merge"],
        }

    def features(self, media, modality):
        if self.options["merge"] == "spatial_unpad":
            return super().features(media, modality)
        return [self.merged(image) for image in media]

    def merged(self, image):
        tiles = self.patches(self.processed(image).pixel_values[0])
        base, *tiles = self.model.model.multi_modal_projector(tiles)
        if self.options["merge"] == "flat":
            return torch.cat([base, *tiles])
        best = hf.image_processing_utils.select_best_resolution(image.size[::-1], self.pinpoints)
        columns, grids = best[1] // TILE, [tile.view(5, 5, -1) for tile in tiles]
        rows = [torch.cat(grids[at : at + columns], 1) for at in range(0, len(grids), columns)]
        return torch.cat([base, torch.cat(rows).flatten(0, 1)])


class OriginalQwen(Original, LlavaOnevision):
    def stated(self):
        return {
            "architectures": ["LlavaQwenForCausalLM"],
            "image_aspect_ratio": "anyres_max_4",
            "image_grid_pinpoints": "(1x1),...,(4x3)",
            "mm_patch_merge_type": "spatial_unpad",
        }

    def features(self, media, modality):
        if modality == "multi-images":
            return self.stills(media)
        return [self.video(x) if isinstance(x, list) else self.stills([x])[0] for x in media]

    def video(self, frames):
        """Each frame is padded, and ends as a whole video does in transformers."""
        return torch.cat([self.halved(pixels) for pixels in self.processed([frames]).pixel_values])


class OriginalVideo(Original, Llava):
    projector = "model.vision_resampler.mm_projector"

    def stated(self):
        return {"architectures": ["LlavaVidForCausalLM"], "num_frames": 4}

    def features(self, media, modality):
        grids = [self.patches(self.processed(frames).pixel_values) for frames in media]
        pooled = [F.avg_pool2d(x.mT.unflatten(2, (5, 5)), 2).flatten(2).mT for x in grids]
        return [self.model.model.multi_modal_projector(x).flatten(0, 1) for x in pooled]


class Idefics3(Oracle):
    added_tokens = (
        *("<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    )

    def build(self):
        config = hf.Idefics3Config(
            text_config=self.text | {"model_type": "llama"},
            vision_config=_VIT | {"image_size": 24},
            image_token_id=self.image_id,
        )
        sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}}
        return hf.Idefics3ForConditionalGeneration(config), Idefics3ImageProcessorPil(**sizes)

    def inputs(self, text, media, modality=None, output_ids=()):
        """A video's frames are images that are not split."""
        is_video = isinstance(media[0], list)
        if is_video:
            (media,) = media
            text = text.replace("<image>", "<image>" * len(media))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=self.tokenizer, pad_token="<unk>")
        processor = hf.Idefics3Processor(self.processor, tokenizer, image_seq_len=4)
        splits = not is_video and modality is None
        given = processor(text=text, images=media, return_tensors="pt", do_image_splitting=splits)
        features = self.model.model.get_image_features(given.pixel_values).pooler_output
        embeddings = self.embed(given.input_ids[0].tolist())
        embeddings[given.input_ids[0] == self.image_id] = torch.cat(list(features)).flatten(0, -2)
        return torch.cat([embeddings, self.embed(output_ids)]), None


class Qwen25VL(Oracle):
    def build(self):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        config = hf.Qwen2_5_VLConfig(
            text_config=self.text | {"rope_parameters": rope},
            vision_config={
                "depth": 3,
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_heads": 2,
                "patch_size": 4,
                "window_size": 24,
                "fullatt_block_indexes": [1],
                "out_hidden_size": 64,
                "tokens_per_second": 3,
            },
            image_token_id=self.image_id,
            video_token_id=self.video_id,
        )
        size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
        processor = hf.Qwen2VLImageProcessorPil(size=size, patch_size=4)
        return hf.Qwen2_5_VLForConditionalGeneration(config), processor

    def patches(self, media):
        """Its video processor needs torchvision, so the frames go through that of images."""
        frames = media + media[-1:] * (len(media) % 2) if isinstance(media, list) else [media] * 2
        given = self.processed(frames)
        singles = given.pixel_values.view(len(frames) // 2, 2, -1, 3, 2, 16)[..., 0, :]
        grid = [len(frames) // 2, *given.image_grid_thw[0, 1:].tolist()]
        return singles.permute(0, 2, 3, 1, 4).reshape(-1, 96), torch.tensor([grid])

    def features(self, media, modality):
        return [self.model.model.visual(*self.patches(each)).pooler_output for each in media]

    def inputs(self, text, media, modality=None, output_ids=(), patch_s=1.0):
        embeddings, _ = super().inputs(text, media, modality, output_ids)
        entries, types, grids = iter(media), [], {1: [], 2: []}
        for token_id in self.tokenizer.encode(text).ids:
            if token_id in (self.image_id, self.video_id):
                kind = 2 if isinstance(entry := next(entries), list) else 1
                grids[kind].append(grid := self.patches(entry)[1][0].numpy())
                types += [kind] * (grid.prod() // 4)
            else:
                types.append(0)
        types = torch.tensor([types + [0] * len(output_ids)])
        positions, _ = self.model.model.get_rope_index(
            input_ids=torch.zeros_like(types),
            mm_token_type_ids=types,
            image_grid_thw=torch.tensor(np.array(grids[1])),
            video_grid_thw=torch.tensor(np.array(grids[2], int)).view(-1, 3),
            second_per_grid_ts=torch.tensor([patch_s] * len(grids[2])),
        )
        return embeddings, positions


class Qwen3VL(Qwen25VL):
    """Its logprobs come from the whole model, since embeddings leave out the deep features."""

    added_tokens = ("<image>", "<video>", "<|vision_start|>", "<|vision_end|>")

    model_type = "qwen3_vl"

    def build(self):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 3, 1]}
        text = self.text | {"rope_parameters": rope, "head_dim": 16, "num_hidden_layers": 3}
        text, has_experts = text | self.options, "num_experts" in self.options
        start_id, end_id = map(self.tokenizer.token_to_id, self.added_tokens[2:])
        config = hf.AutoConfig.for_model(
            self.model_type + "_moe" * has_experts,
            text_config=text,
            vision_config={
                "depth": 3,
                "hidden_size": 32,
                "intermediate_size": 48,
                "num_heads": 2,
                "patch_size": 4,
                "num_position_embeddings": 25,
                "deepstack_visual_indexes": [0, 1],
                "out_hidden_size": text["hidden_size"],
            },
            image_token_id=self.image_id,
            video_token_id=self.video_id,
            vision_start_token_id=start_id,
            vision_end_token_id=end_id,
            tie_word_embeddings=not has_experts,
        )
        size = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
        processor = hf.Qwen2VLImageProcessorPil(size=size, patch_size=4)
        return hf.AutoModelForImageTextToText.from_config(config), processor

    def logprobs(self, text, media, output_ids, modality=None):
        """Each entry is an image or, as a video has them, a pair of frames."""
        pixels, grids = zip(*map(self.patches, media), strict=True)
        lengths, ids = (int(grid.prod()) // 4 for grid in grids), []
        for each in self.tokenizer.encode(text).ids:
            ids += [each] * next(lengths) if each == self.image_id else [each]
        types = torch.tensor([[each == self.image_id for each in ids] + [0] * len(output_ids[1:])])
        # An output that happens to be a placeholder must not count as one.
        marks = self.model.config
        marks.image_token_id, marks.video_token_id = -1, -2
        embed = self.model.get_input_embeddings()
        with embed.register_forward_pre_hook(lambda _, given: given[0].clamp(min=0)):
            logits = self.model(
                input_ids=torch.tensor([ids + output_ids[:-1]]).masked_fill(types.bool(), -1),
                mm_token_type_ids=types.long(),
                pixel_values=torch.cat(pixels),
                image_grid_thw=torch.cat(grids),
            ).logits
        return logits[0, -len(output_ids) :].log_softmax(1)


class Qwen35(Qwen3VL):
    model_type = "qwen3_5"


class Gemma3(Oracle):
    """Its logprobs come from the whole model, under the masks that it generates with."""

    added_tokens = ("<image>", "<video>", "<soft>", "<end>")
    types_name = "token_type_ids"

    def build(self):
        self.tokenizer.add_tokens(["\n" * count for count in range(1, 6)])
        self.soft_id, end_id = map(self.tokenizer.token_to_id, self.added_tokens[2:])
        text = {"head_dim": 16, "sliding_window": 7, "layer_types": FIRST_SLIDES}
        config = hf.Gemma3Config(
            text_config=self.text | text | {"vocab_size": self.tokenizer.get_vocab_size()},
            vision_config=_VIT | {"patch_size": 5},
            mm_tokens_per_image=9,
            boi_token_index=self.image_id,
            eoi_token_index=end_id,
            image_token_index=self.soft_id,
        )
        processor = hf.Gemma3ImageProcessorPil(**_SIGLIP_SIZES, **self.options)
        return hf.Gemma3ForConditionalGeneration(config), processor

    def marked(self, text, media):
        """The prompt's ids, and the features that take the place of each `soft_id`."""
        names = {"boi_token": "<image>", "image_token": "<soft>", "eoi_token": "<end>"}
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, extra_special_tokens=names
        )
        processor = hf.Gemma3Processor(self.processor, tokenizer, image_seq_length=9)
        given = processor(text=text, images=[media], return_tensors="pt", **self.options)
        features = self.model.model.get_image_features(given.pixel_values).pooler_output
        return given.input_ids[0].tolist(), torch.cat(list(features))

    def inputs(self, text, media, modality=None, output_ids=()):
        return self._embedded(text, media, output_ids)[0], None

    def _embedded(self, text, media, output_ids):
        ids, features = self.marked(text, media)
        is_soft = torch.tensor([each == self.soft_id for each in ids] + [False] * len(output_ids))
        ids = torch.tensor([*ids, *output_ids]).masked_fill(is_soft, 0)
        embeddings = self.embed(ids.tolist())
        embeddings[is_soft] = features
        return embeddings, ids, is_soft

    def logprobs(self, text, media, output_ids, modality=None):
        embeddings, ids, is_soft = (x[None] for x in self._embedded(text, media, output_ids[:-1]))
        model, language_model = self.model, self.model.model.language_model
        masks = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, **{self.types_name: is_soft.long()}
        )
        given = {"inputs_embeds": embeddings, "attention_mask": masks}
        if getattr(language_model, "hidden_size_per_layer_input", 0):
            given["per_layer_inputs"] = language_model.get_per_layer_inputs(ids)
        return model(**given).logits[0, -len(output_ids) :].log_softmax(1)


class Gemma4(Gemma3):
    """Its processors of video need torchvision, so frames go through that of images."""

    added_tokens = ("<image>", "<video>", "<start>", "<end>")
    types_name = "mm_token_type_ids"
    model_type = "gemma4"
    sizes = (("patch_size", 2), ("pooling_kernel_size", 2))
    interval_s = 1 / 24

    def build(self):
        self.soft_id = self.image_id
        start_id, end_id = map(self.tokenizer.token_to_id, self.added_tokens[2:])
        vocab = {"vocab_size_per_layer_input": self.text["vocab_size"]}
        config = hf.AutoConfig.for_model(
            self.model_type,
            text_config=self.text | {"head_dim": 16} | self.options["text"] | vocab,
            vision_config=dict(self.sizes) | self.options["vit"],
            audio_config=self.options.get("audio"),
            image_token_id=self.image_id,
            video_token_id=self.video_id,
            audio_token_id=0,
            boi_token_id=start_id,
            eoi_token_id=end_id,
        )
        model = hf.AutoModelForImageTextToText.from_config(config)
        generator = torch.Generator().manual_seed(1)
        for name, x in model.named_buffers():
            if name.endswith(("layer_scalar", "std_scale", "std_bias", "_min", "_max")):
                x.uniform_(0.6, 2.5, generator=generator).mul_(-1 if name.endswith("_min") else 1)
        return model, Gemma4ImageProcessorPil(max_soft_tokens=70, **dict(self.sizes))

    def save(self):
        super().save()
        (self.folder / "video_preprocessor_config.json").write_text(json.dumps(dict(self.sizes)))

    def encoded(self, image):
        given = self.processed(image)
        features = self.model.model.get_image_features(given.pixel_values, given.image_position_ids)
        return features.pooler_output[0]

    def marked(self, text, media):
        first, *rest = re.split("<image>|<video>", text)
        features = []
        for entry, after in zip(media, rest, strict=True):
            pieces = []
            for index, frame in enumerate(entry if isinstance(entry, list) else [entry]):
                features.append(self.encoded(frame))
                time = time_of(index * self.interval_s) if isinstance(entry, list) else ""
                pieces.append(f"{time}<start>{'<image>' * len(features[-1])}<end>")
            first += " ".join(pieces) + after
        return self.tokenizer.encode(first).ids, torch.cat(features)


class Gemma4Unified(Gemma4):
    model_type = "gemma4_unified"

    def encoded(self, image):
        """Its own processor is Gemma 4's, but for joining each square of patches into one."""
        grid = self.processed(image).image_position_ids[0].amax(0) + 1
        whole = Gemma4ImageProcessorPil(max_soft_tokens=70, patch_size=4, pooling_kernel_size=1)
        given = whole(image, return_tensors="pt")
        assert torch.equal(2 * (given.image_position_ids[0].amax(0) + 1), grid)
        features = self.model.model.get_image_features(given.pixel_values, given.image_position_ids)
        return torch.cat(list(features.pooler_output))


def time_of(seconds):
    return f"{int(seconds // 60):02}:{int(seconds % 60):02} "


_GEMMA4_VIT = {key: _VIT[key] for key in ("hidden_size", "intermediate_size")} | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "position_embedding_size": 160,
}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

FAMILIES = {
    "gemma3": (Gemma3, {}),
    "gemma3-crops": (Gemma3, _PAN_AND_SCAN),
    "gemma4": (
        Gemma4,
        {"text": GEMMA4_MOE | _BOTH_WAYS, "vit": _GEMMA4_VIT | {"standardize": True}},
    ),
    "gemma4-small": (
        Gemma4,
        {
            "text": GEMMA4_SMALL,
            "vit": _GEMMA4_VIT | {"use_clipped_linears": True},
            "audio": _GEMMA4_AUDIO,
        },
    ),
    "gemma4-unified": (
        Gemma4Unified,
        {
            "text": GEMMA4_LARGE,
            "vit": {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
        },
    ),
    "llava": (Llava, {}),
    "llava-padded": (Llava, {"pads": True, "config": {"vision_feature_layer": [0, -1]}}),
    "llava-class-token": (Llava, {"config": {"vision_feature_select_strategy": "full"}}),
    "llava-siglip": (
        Llava,
        {"vit": "siglip", "text": "qwen2", "config": {"multimodal_projector_bias": False}},
    ),
    "llava-next": (LlavaNext, {}),
    "onevision": (LlavaOnevision, {"config": {"tie_word_embeddings": True}}),
    "original": (OriginalLlama, {"stores": "layers.1"}),
    "original-pad": (OriginalLlama, {"pads": True, "stores": "nothing"}),
    "original-flat": (OriginalMistral, {"merge": "flat"}),
    "original-spatial": (OriginalMistral, {"merge": "spatial"}),
    "original-unpad": (OriginalMistral, {"merge": "spatial_unpad"}),
    "original-qwen": (OriginalQwen, {"config": {"vision_feature_layer": -2}}),
    "original-video": (OriginalVideo, {}),
    "idefics3": (Idefics3, {}),
    "qwen2.5-vl": (Qwen25VL, {}),
    "qwen3-vl": (Qwen3VL, {}),
    "qwen3-vl-moe": (
        Qwen3VL,
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "qwen3.5": (Qwen35, DELTA),
    "qwen3.5-moe": (Qwen35, DELTA_MOE),
}
