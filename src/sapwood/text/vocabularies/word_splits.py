"""How byte-level vocabularies cut text into words. A GGUF file holds only the name of its way."""

from typing import NamedTuple

from sapwood.text.vocabularies.tiktoken import KIMI_PATTERN


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    keeps_words: bool = False  # whether a word that is a token skips the merges
    adds_bos: bool = False  # if the file does not say


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS, _TRIPLE = r"\p{N}", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_EAST_ASIAN = (  # Hangul, punctuation, Bopomofo and the rest
    "[\uac00-\ud7a3\u3131-\u318e]+"
    "|[\uff01\uff0c\uff1a\uff1b\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_word(number: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_BEFORE}[{letters}]+|{number}|{signs}|{_SPACES}"


def _by_case(number: str, end: str = "") -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{end}|{_BEFORE}{_UPPER}+{_LOWER}*{end}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# DeepSeek lists the letters that have a case, but not Armenian's and Georgian's small ones, those
# of mathematics, or some that are rare.
_UNLISTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_CASED = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]"
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?{_CASED}+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _HAN_AND_HANGUL,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _DIGITS,
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_BY_NAMES = {
    "default": WordSplit((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLE)),
    "falcon": WordSplit((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLE)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum modern-bert "
    "roberta-bpe exaone4 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": WordSplit(
        (_GPT2,)
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": WordSplit(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": WordSplit(
        (_by_word(_DIGITS),), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordSplit((_by_word(_DIGITS),)),
    "glm4 glm5": WordSplit((_by_word(_DIGITS),), True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open kormo f2llmv2 grok-2 "
    "domyn-edge": WordSplit((_by_word(_DIGIT),)),
    "seed-coder": WordSplit(
        (rf"{_CONTRACTION}|{_BEFORE}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)
    ),
    "ufakzeka": WordSplit((_by_word(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "poro-chat bloom gpt3-finnish": WordSplit((_BLOOM,)),
    "viking": WordSplit((_BLOOM, _DIGIT)),
    "youtu": WordSplit((_EAST_ASIAN, _by_case(_DIGIT, f"{_CONTRACTION}?")), True),
    "qwen35": WordSplit((_by_word(_DIGIT, r"\p{L}\p{M}"),)),
    "minicpm5": WordSplit((_DIGITS, _by_word(r"\p{N}+")), True),
    "tekken pixtral nemotron-3.5-embed": WordSplit((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": WordSplit((_by_case(_DIGITS, f"{_CONTRACTION}?"),)),
    "granite-embed-multi-97m": WordSplit((_by_case(_DIGITS, f"{_CONTRACTION}?"),), True),
    "kimi-k2": WordSplit((KIMI_PATTERN,)),
    "deepseek-llm": WordSplit(_DEEPSEEK),
    "deepseek-coder": WordSplit((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": WordSplit(_DEEPSEEK_V3),
}
WORD_SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
