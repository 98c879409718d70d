"""A family is the schema of its config.json, and how it differs from the shared decoder."""

from sapwood.models.families.base import Family
from sapwood.models.families.bert import Bert, Roberta
from sapwood.models.families.deepseek_v2 import DeepseekV2
from sapwood.models.families.deepseek_v3 import DeepseekV3
from sapwood.models.families.distilbert import DistilBert
from sapwood.models.families.gemma import Gemma
from sapwood.models.families.gemma2 import Gemma2
from sapwood.models.families.gemma3 import Gemma3
from sapwood.models.families.gemma4 import Gemma4, Gemma4Unified
from sapwood.models.families.glm4_moe import Glm4Moe
from sapwood.models.families.glm4_moe_lite import Glm4MoeLite
from sapwood.models.families.gpt2 import Gpt2
from sapwood.models.families.gpt_oss import GptOss
from sapwood.models.families.granite import Granite, GraniteMoe, GraniteMoeHybrid
from sapwood.models.families.lfm2 import Lfm2, Lfm2Moe
from sapwood.models.families.llama import Llama
from sapwood.models.families.minicpm import MiniCpm
from sapwood.models.families.minicpm3 import MiniCpm3
from sapwood.models.families.minimax_m2 import MiniMaxM2
from sapwood.models.families.mistral import Mistral
from sapwood.models.families.mixtral import Mixtral
from sapwood.models.families.modernbert import ModernBert
from sapwood.models.families.mpnet import MpNet
from sapwood.models.families.nemotron_h import NemotronH
from sapwood.models.families.nomic_bert import NomicBert
from sapwood.models.families.phi3 import Phi3
from sapwood.models.families.qwen2 import Qwen2
from sapwood.models.families.qwen2_moe import Qwen2Moe
from sapwood.models.families.qwen3 import Qwen3
from sapwood.models.families.qwen3_5 import Qwen35, Qwen35Moe
from sapwood.models.families.qwen3_moe import Qwen3Moe
from sapwood.models.families.qwen3_next import Qwen3Next
from sapwood.models.families.qwen3_vl import Qwen3VlMoeText, Qwen3VlText
from sapwood.models.families.stablelm import StableLm
from sapwood.models.families.xverse import Xverse

# By the start of a name in the config's `architectures`. Its ending picks the head.
FAMILIES: dict[str, type[Family]] = {
    "Bert": Bert,
    "Camembert": Roberta,
    "DeepseekV2": DeepseekV2,
    "DeepseekV3": DeepseekV3,
    "DistilBert": DistilBert,
    "Gemma": Gemma,
    "Gemma2": Gemma2,
    "Gemma3": Gemma3,
    "Gemma3Text": Gemma3,
    "Gemma4": Gemma4,
    "Gemma4Text": Gemma4,
    "Gemma4Unified": Gemma4Unified,
    "Gemma4UnifiedText": Gemma4Unified,
    "Glm4Moe": Glm4Moe,
    "Glm4MoeLite": Glm4MoeLite,
    "GPT2": Gpt2,
    "GptOss": GptOss,
    "Granite": Granite,
    "GraniteMoe": GraniteMoe,
    "GraniteMoeHybrid": GraniteMoeHybrid,
    "GraniteMoeShared": GraniteMoe,
    "Lfm2": Lfm2,
    "Lfm2Moe": Lfm2Moe,
    "Llama": Llama,
    "MiniCPM": MiniCpm,
    "MiniCPM3": MiniCpm3,
    "MiniMaxM2": MiniMaxM2,
    "Mistral": Mistral,
    "Mixtral": Mixtral,
    "ModernBert": ModernBert,
    "MPNet": MpNet,
    "NemotronH": NemotronH,
    "NomicBert": NomicBert,
    "Phi3": Phi3,
    "Qwen2": Qwen2,
    "Qwen2Moe": Qwen2Moe,
    "Qwen3": Qwen3,
    "Qwen3_5": Qwen35,
    "Qwen3_5Moe": Qwen35Moe,
    "Qwen3_5MoeText": Qwen35Moe,
    "Qwen3_5Text": Qwen35,
    "Qwen3Moe": Qwen3Moe,
    "Qwen3Next": Qwen3Next,
    "Qwen3VLMoeText": Qwen3VlMoeText,
    "Qwen3VLText": Qwen3VlText,
    "Roberta": Roberta,
    "StableLm": StableLm,
    "TorchNativeLlama": Llama,
    "XLMRoberta": Roberta,
    "Xverse": Xverse,
    "XverseMoe": Xverse,
}
