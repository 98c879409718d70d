"""How each family of models writes its tool calls, by the parser's name and the template."""

from sapwood.protocol.errors import RequestError
from sapwood.text.tools.formats import headers, literals, objects, tags
from sapwood.text.tools.formats.base import ToolFormat

# Under SGLang's names and vLLM's.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "granite4"), objects.HERMES),
    "mistral": objects.MISTRAL,
    "mistral_args": objects.MISTRAL_ARGS,
    "granite": objects.GRANITE3,
    **dict.fromkeys(("llama3", "llama3_json"), objects.LLAMA3),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), literals.PYTHONIC),
    "lfm2": literals.LFM2,
    "gemma4": literals.GEMMA4,
    "nemotron_json": objects.NEMOTRON,
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), tags.QWEN3_CODER),
    "seed_oss": tags.SEED_OSS,
    **dict.fromkeys(("glm", "glm45"), tags.GLM),
    "glm47": tags.GLM47,
    **dict.fromkeys(("minimax-m2", "minimax_m2"), tags.MINIMAX_M2),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), headers.DEEPSEEK_V31),
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), headers.DEEPSEEK_V3),
    "kimi_k2": headers.KIMI_K2,
    **dict.fromkeys(("gpt-oss", "openai"), headers.GPT_OSS),
}
# The first format whose signs are all in a chat template is the model's.
TOOL_SIGNS = [
    ("gpt-oss", "<|channel|>", "functions."),
    ("gemma4", literals.GEMMA_CALL[0]),
    ("kimi_k2", headers.KIMI_CALLS[0]),
    ("deepseekv3", headers.DEEPSEEK_BEGIN, "```json"),
    ("deepseekv31", headers.DEEPSEEK_BEGIN),
    ("minimax-m2", tags.MINIMAX_CALLS[0]),
    ("seed_oss", "<seed:tool_call>"),
    ("qwen3_coder", "<tool_call>", "<function=", "<parameter="),
    ("glm47", "<tool_call>", "</arg_key><arg_value>"),
    ("glm45", "<tool_call>", "<arg_key>"),
    ("hermes", "<tool_call>"),
    ("nemotron_json", "<TOOLCALL>"),
    ("lfm2", literals.LFM_CALLS[0]),
    ("lfm2", "<|im_start|>", "List of tools: "),  # the earlier templates never write a call
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("mistral_args", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral", "[TOOL_CALLS]"),
    ("pythonic", "<|python_start|>"),
    ("llama3", "<|start_header_id|>", '"parameters"'),
]


def tool_format(name: object) -> ToolFormat:
    if not isinstance(name, str) or name not in TOOL_FORMATS:
        raise RequestError("tool_call_parser", f"must be one of {', '.join(TOOL_FORMATS)}")
    return TOOL_FORMATS[name]
