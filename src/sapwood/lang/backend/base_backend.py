"""What the language needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Self

from sapwood.lang.chat_template import ChatTemplate, get_chat_template
from sapwood.lang.choices import ChoicesDecision, ChoicesSamplingMethod
from sapwood.lang.sampling import GenOptions
from sapwood.lang.transcript import Transcript

# New text, with the meta_info so far.
Deltas = Generator[tuple[str, dict[str, Any]], None, None]


@dataclass(frozen=True, slots=True)
class Completion:
    texts: list[str]  # one for each sample
    meta_info: dict[str, Any] = field(default_factory=dict)  # of the first
    is_cut: bool = False  # whether the first ran into its token limit


class BaseBackend(ABC):
    """Many threads call one at once. Whatever a method raises becomes its state's `error()`."""

    chat_template: ChatTemplate = get_chat_template("default")
    is_chat_model = False  # whether it takes only whole messages
    speculates = False  # whether num_api_spec_tokens applies: with a prefix cache it saves nothing

    @abstractmethod
    def get_model_name(self) -> str: ...

    @abstractmethod
    def generate(self, transcript: Transcript, params: GenOptions) -> Completion: ...

    @abstractmethod
    def generate_stream(self, transcript: Transcript, params: GenOptions) -> Deltas:
        """For one sample. Closing the generator ends the request."""

    def get_chat_template(self) -> ChatTemplate:
        return self.chat_template

    def with_adapter(self, lora_path: str | None) -> Self:
        """This backend, for a run whose every request is under that adapter."""
        if lora_path:
            raise ValueError(f"lora_path: the {type(self).__name__} backend has no adapters")
        return self

    def select(
        self,
        transcript: Transcript,
        choices: list[str],
        temperature: float,
        choices_method: ChoicesSamplingMethod,
    ) -> ChoicesDecision:
        raise NotImplementedError(f"{self.get_model_name()} cannot score choices: use gen instead")

    def prefill(self, transcript: Transcript) -> None:
        """Puts the text in the prefix cache, if there is one."""
        return

    def flush_cache(self) -> bool:
        return False

    def get_server_info(self) -> dict[str, Any] | None:
        return None
