"""Every setting is declared once, for its keyword, its flag, its checks and the manual."""

import argparse
import copy
import difflib
import json
import logging
from dataclasses import FrozenInstanceError, dataclass, field, fields
from functools import cache
from typing import Any, Self

from sapwood.protocol.footprint import Share
from sapwood.protocol.settings.declared import (
    AccessFlags,
    KernelFlags,
    LogFlags,
    MediaFlags,
    ModelFlags,
    RequestFlags,
    SchedulingFlags,
    ServerFlags,
    WatchingFlags,
)
from sapwood.protocol.settings.foreign import IdleFlags, UnbuiltFlags
from sapwood.protocol.settings.guards import (
    as_origin,
    check_hosts,
    check_keys,
    keys_from_environment,
)
from sapwood.protocol.settings.habits import HABITS
from sapwood.protocol.settings.option import Option, flag_of, json_object
from sapwood.protocol.settings.optional import (
    MAX_DRAFT_TOKENS,
    AdapterFlags,
    DecodingFlags,
    DeviceFlags,
    QuantizationFlags,
)
from sapwood.protocol.settings.speculative_config import from_speculative_config
from sapwood.protocol.settings.tiers import TierFlags, stores_from_environment

__all__ = [
    "ModelSettings",
    "Option",
    "ServerArgs",
    "ServerSettings",
    "by_first_name",
    "flag_of",
    "groups",
    "options",
]

logger = logging.getLogger(__name__)


# In the manual's order.
_GROUPS = (
    *(ModelFlags, ServerFlags, AccessFlags, MediaFlags, SchedulingFlags, TierFlags, RequestFlags),
    *(LogFlags, WatchingFlags, QuantizationFlags, AdapterFlags, DeviceFlags, DecodingFlags),
    *(KernelFlags, UnbuiltFlags, IdleFlags),
)


class _OfServer(WatchingFlags, LogFlags, AccessFlags, ServerFlags):
    pass


class _OfModel(
    IdleFlags,
    UnbuiltFlags,
    KernelFlags,
    DecodingFlags,
    DeviceFlags,
    AdapterFlags,
    QuantizationFlags,
    LogFlags,
    RequestFlags,
    TierFlags,
    SchedulingFlags,
    MediaFlags,
    ModelFlags,
):
    pass


class _Settings:
    """A keyword of None means the default. Only `__init__` checks and warns, so that a copy, or one
    that is decoded from a message, is silent."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"{name}: settings do not change; use replace()")

    def replace(self, **changes: Any) -> Self:
        """A copy with other values, which are not checked."""
        derived = copy.copy(self)
        vars(derived).update(changes)
        return derived

    def _take(self, given: dict[str, Any]) -> None:
        for option in options(type(self)):
            is_given = option.name in given
            vars(self)[option.name] = (
                option.check(given.pop(option.name)) if is_given else option.default
            )
        for name in given:
            raise ValueError(f"{name}: is not one of {type(self).__name__}")


@dataclass(init=False)
class ServerSettings(_OfServer, _Settings):
    """How to listen, whom to let in, and what to keep and to log. No worker is sent these."""

    def __init__(self, **keywords: Any) -> None:
        given = by_first_name(keywords)
        self._take(given | keys_from_environment(given))
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_certfile: a private key needs its certificate")
        if self.allow_remote_management and (self.api_key or self.admin_api_key):
            raise ValueError("allow_remote_management: a key decides who may manage; drop one")
        check_keys(self.api_key, self.admin_api_key)
        vars(self)["allowed_origins"] = tuple(map(as_origin, self.allowed_origins))


@dataclass(init=False)
class ModelSettings(_OfModel, _Settings):
    """How to load and run one model."""

    # (hub id, commit), as `pin_commits` found them at the start. Workers are sent them.
    commits: tuple[tuple[str, str], ...] = field(default=(), init=False, repr=False, compare=False)
    # For those that the hub listed: (hub id, the cache's folder, all of the commit's files).
    listings: tuple[tuple[str, str, tuple[str, ...]], ...] = field(
        default=(), init=False, repr=False, compare=False
    )
    # Its part of the memory, if a server has measured that out.
    share: Share | None = field(default=None, init=False, repr=False, compare=False)

    def __init__(self, model_path: Any = None, **keywords: Any) -> None:
        given = by_first_name({"model_path": model_path, **keywords})
        if (name := "json_model_override_args") in given:
            given[name] = json.dumps(json_object(name, given[name]))
        if given.get("torchao_config") == "":  # SGLang's default
            del given["torchao_config"]
        if isinstance(paths := given.get("lora_paths"), dict):
            given["lora_paths"] = [f"{name}={path}" for name, path in paths.items()]
        speculative_config = given.pop("speculative_config", None)
        self._take(stores_from_environment(given) | given)
        if speculative_config is not None:
            self._take_speculative(from_speculative_config(speculative_config))
        self._check_together()
        check_hosts(self.allowed_media_domains)
        vars(self).update(
            tokenizer_path=self.tokenizer_path or self.model_path,
            served_model_name=self.served_model_name or self.model_path,
            speculative_num_draft_tokens=min(self.speculative_num_draft_tokens, MAX_DRAFT_TOKENS),
        )
        self._respell("disable_flashinfer", "attention_backend", "triton")
        self._respell("disable_flashinfer_sampling", "sampling_backend", "pytorch")

    def _take_speculative(self, given: dict[str, Any]) -> None:
        for option in (each for each in options(ModelSettings) if each.name in given):
            try:
                value = option.check(given[option.name])
            except ValueError as error:
                raise ValueError(f"speculative_config: as {error}") from None
            if getattr(self, option.name) not in (option.default, value):
                raise ValueError(f"speculative_config: contradicts {option.flags[0]}; drop one")
            vars(self)[option.name] = value

    def _check_together(self) -> None:
        if not self.model_path:
            raise ValueError("model_path: name a checkpoint folder or a Hugging Face hub id")
        if self.quantization and self.torchao_config:
            raise ValueError("torchao_config: quantization is given too; drop one")
        if self.tp_size % self.nnodes:
            raise ValueError(f"tp_size: must be a multiple of nnodes, which is {self.nnodes}")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"node_rank: must be below nnodes, which is {self.nnodes}")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise ValueError("dist_init_addr: give the first machine's host:port, on every machine")
        if self.nnodes > 1 and self.dp_size > 1:
            raise ValueError("dp_size: replicas share one machine; for more, use sapwood[ray]")
        algorithm, draft = self.speculative_algorithm.upper(), self.speculative_draft_model_path
        if algorithm in ("STANDALONE", "EAGLE3") and not draft:
            raise ValueError(f"speculative_draft_model_path: the algorithm {algorithm} needs one")
        if algorithm in ("NGRAM", "NONE") and draft:
            raise ValueError(
                f"speculative_draft_model_path: the algorithm {algorithm} takes none: drop one"
            )

    def _respell(self, switch: str, name: str, value: str) -> None:
        """Turns an old switch into the setting that replaced it."""
        if not getattr(self, switch):
            return
        if getattr(self, name) not in (None, value):
            raise ValueError(f"{switch}: contradicts {name}={getattr(self, name)!r}; drop one")
        logger.warning("%s is an old spelling of %s %s", flag_of(switch), flag_of(name), value)
        vars(self).update({name: value, switch: False})


@dataclass(init=False)
class ServerArgs(_OfServer, _OfModel, _Settings):
    """All settings in one, as SGLang has them. They may be changed until they are used."""

    commits = ()  # no field, since programs pass `asdict` of these as keywords

    def __init__(self, model_path: Any = None, **keywords: Any) -> None:
        for half in _halves(by_first_name({"model_path": model_path, **keywords})):
            vars(self).update(vars(half))

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def split(self) -> tuple[ServerSettings, ModelSettings]:
        """Checks them again, as they now are."""
        server, model = _halves(vars(self))
        return server, model.replace(commits=self.commits)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> None:
        for description, members in groups():
            group = parser.add_argument_group(description.partition("\n")[0].lower())
            for option in members:
                option.add_flag(group)

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{option.name: getattr(args, option.name) for option in options()})


def _halves(given: dict[str, Any]) -> tuple[ServerSettings, ModelSettings]:
    def own(kind: type) -> dict[str, Any]:
        return {option.name: given.get(option.name) for option in options(kind)}

    model = ModelSettings(**own(ModelSettings))
    return ServerSettings(**own(ServerSettings)), model


@cache
def groups(kind: type = ServerArgs) -> list[tuple[str, list[Option]]]:
    """Each with its description, whose first line is a title."""
    own = [group for group in _GROUPS if issubclass(kind, group)]
    return [(group.__doc__ or "", [Option.of(each) for each in fields(group)]) for group in own]


def options(kind: type = ServerArgs) -> list[Option]:
    return [option for _, members in groups(kind) for option in members]


def by_first_name(keywords: dict[str, Any]) -> dict[str, Any]:
    """Resolves aliases, and drops the keywords that ask for the default."""
    first_names = {
        name: option.name for option in options() for name in (option.name, *option.rule.aliases)
    }
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in first_names:
            if habit := HABITS.get(flag_of(name)):
                advice = f"write {habit.ours[2:].replace('-', '_')}" if habit.ours else habit.advice
                raise ValueError(f"{name}: is another engine's setting: {advice}")
            closest = difflib.get_close_matches(name, first_names, n=1)
            hint = f"; did you mean {closest[0]}?" if closest else ""
            raise ValueError(f"{name}: no such setting{hint}")
        if value is None:
            continue
        if first_names[name] in given:
            raise ValueError(f"{name}: another name for the same setting is given too; drop one")
        given[first_names[name]] = value
    return given
