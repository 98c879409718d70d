"""The routes that a batch's lines may go to. A line is decoded and prepared as a request is."""

from sapwood.engine.core import Core
from sapwood.server.native.generate import GenerateReplies, NativeBody
from sapwood.server.openai.chat import ChatBody, ChatReplies
from sapwood.server.openai.completions import CompletionBody, CompletionReplies
from sapwood.server.openai.pooling import EmbeddingsBody, prepare_embeddings
from sapwood.server.stored.responses.request import UnstoredBody, prepare_unstored
from sapwood.server.stored.runner import Endpoints


def _prepare_chat(core: Core, body: ChatBody, tenant: str) -> ChatReplies:
    return ChatReplies(core, body.conversation(), tenant)


ENDPOINTS: Endpoints = {
    "/v1/chat/completions": (ChatBody, _prepare_chat),
    "/v1/completions": (CompletionBody, CompletionReplies),
    "/v1/responses": (UnstoredBody, prepare_unstored),
    "/v1/embeddings": (EmbeddingsBody, prepare_embeddings),
    "/generate": (NativeBody, GenerateReplies),
}
