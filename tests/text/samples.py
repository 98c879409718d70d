"""Small tokenizers of the two kinds that language models use."""

from functools import cache

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from sapwood.text.tokenizer import Tokenizer

CONFIG = {"bos_token": "<s>", "eos_token": "</s>"}
BOS, EOS = 1, 2
_SPECIAL = ["<unk>", "<s>", "</s>"]
_CORPUS = ["red green blue, the oak and the ash 12 times.\n", "Åsen 森 森林 go ok"] * 4


@cache
def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return backend


@cache
def byte_fallback():
    """Laid out like Llama 2's: it adds BOS, and a space before the text."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("e", "e"), ("ee", "n"), ("▁", "▁"), ("▁", "b")]
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abdeghklnorstu森", *map("".join, merges)]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(_SPECIAL)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return backend


def wrapped(backend):
    return Tokenizer(backend, CONFIG)


def random_text(rng, num_words):
    words = ["red", " green", " blue", " the", "森", "林", "🌲", "🦉", "Å", "\n", "  ", "12", "."]
    return "".join(rng.choices(words, k=num_words))


def random_chunks(rng, items):
    """`items` cut at random, with some empty pieces."""
    cuts = sorted(rng.choices(range(len(items) + 1), k=rng.randrange(len(items) + 2)))
    return [items[start:end] for start, end in zip([0, *cuts], [*cuts, len(items)], strict=True)]
