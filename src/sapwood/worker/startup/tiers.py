"""Sets up the cache's lower tiers from the settings. It takes no memory, and waits for nothing."""

import errno
import hashlib
import json
import logging
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import torch

from sapwood.kernels.backend import Backend
from sapwood.models.checkpoint import Checkpoint
from sapwood.models.config import ModelConfig
from sapwood.models.draft_head_spec import DraftHeadSpec
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings
from sapwood.protocol.settings.optional import QuantizationFlags
from sapwood.worker.device import memory_of, name_of
from sapwood.worker.execution.runner import ModelRunner
from sapwood.worker.loop import Worker
from sapwood.worker.ranks.group import RankGroup
from sapwood.worker.startup.sizing import GIB
from sapwood.worker.tiers.access import PoolAccess
from sapwood.worker.tiers.disk import DiskStore
from sapwood.worker.tiers.host import HostTier
from sapwood.worker.tiers.identity import Identity, Source
from sapwood.worker.tiers.lower import LowerTiers
from sapwood.worker.tiers.mover import Mover
from sapwood.worker.tiers.store import CheckedStore, PrefixStore
from sapwood.worker.tiers.stores import Stores

logger = logging.getLogger(__name__)

HOST_SHARE = 2 / 3  # of the memory that is free at the start
_MARGIN_SHARE = 1 / 8  # of all memory, which the host tier leaves free unless it is given a size
_PACKAGE = Path(__file__).parents[2]


class TierSetup:
    """Made before the weights are loaded, so that bad settings stop the start at once."""

    def __init__(
        self, settings: ModelSettings, config: ModelConfig, head: DraftHeadSpec | None
    ) -> None:
        self._settings = settings
        self._config = config
        self._shares = not (settings.disable_radix_cache or config.reads_whole_prompts)
        self._stores = [CheckedStore(each) for each in _open_stores(settings) if self._shares]
        self._model = _source(Checkpoint.of(settings))
        self._head = _source(head.checkpoint) if head else None

    def mover(self, runner: ModelRunner, backend: Backend, group: RankGroup | None) -> Mover | None:
        """Every rank has one, or none does."""
        settings, pages = self._settings, runner.pool.pages
        has_host = self._shares and settings.has_host_cache(pages.device.type)
        if not (has_host or self._stores):
            return None
        access = PoolAccess(pages, runner.lulls)
        host_bytes, margin_bytes = host_sizes(settings, pages.nbytes) if has_host else (0, 0)
        host = HostTier(access, host_bytes // access.page_bytes, margin_bytes)
        setup = self._describe(runner, backend) if self._stores else ""
        heads = [self._head] if self._head and runner.model.draft_head else []

        def identify(source: Source | None) -> Identity:
            sources = [source, *heads] if source else None
            return Identity(setup, sources, self._stores, group.rank if group else 0)

        mover = Mover(access, host, Stores(self._stores, access, host, identify))
        mover.stores.follow(self._model)
        if group and group.rank:
            mover.report = group.send
        return mover

    def _describe(self, runner: ModelRunner, backend: Backend) -> str:
        """All but the weights that shapes a page."""
        settings, config, device = self._settings, self._config, runner.device
        is_exact, head = settings.enable_deterministic_inference, runner.model.draft_head
        facts = [
            _code_digest(with_extension=device.type == "cpu"),
            config.family.is_foreign and version("transformers"),
            Checkpoint.of(settings).configs()[0],
            [getattr(settings, each.name) for each in fields(QuantizationFlags)],
            [config.context_length, config.task, config.num_ranks],
            [runner.model.weights.dtype, runner.pool.layout],
            [backend.attention_name, type(backend.ops).__name__, device.type, is_exact],
            head and [head.spec.kind, head.spec.checkpoint.configs()[0]],
            # Other hardware rounds otherwise, and draws other random weights.
            (is_exact or settings.load_format == "dummy") and [name_of(device), torch.__version__],
        ]
        return json.dumps(facts, sort_keys=True, default=repr)


def _code_digest(*, with_extension: bool) -> str:
    """Of all that computes a page or lays it out. Two commits may have one version number."""
    folders = "kernels", "models", "scheduler", "worker"
    files = [file for folder in folders for file in sorted((_PACKAGE / folder).rglob("*.py"))]
    files += sorted(_PACKAGE.glob("kernels/cpu/*.so")) if with_extension else []
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _source(checkpoint: Checkpoint) -> Source:
    return checkpoint, checkpoint.stamp()


def host_sizes(settings: ModelSettings, pool_bytes: int) -> tuple[int, int]:
    """The bytes that one rank may take, and those that it must leave free on the machine."""
    num_sharing = settings.dp_size * settings.tp_size // settings.nnodes
    if settings.host_cache_gb is not None:
        return int(settings.host_cache_gb * GIB / num_sharing), GIB
    if settings.hicache_size:
        return int(settings.hicache_size * 1e9), GIB
    if settings.hicache_ratio:
        return int(settings.hicache_ratio * pool_bytes), GIB
    num_sharing *= settings.share.num_host_tiers if settings.share else 1
    free_bytes, total_bytes = memory_of(torch.device("cpu"))
    return int(max(0, free_bytes) * HOST_SHARE / num_sharing), int(total_bytes * _MARGIN_SHARE)


def attach_tiers(worker: Worker, group: RankGroup | None) -> None:
    """After the warm-up, whose pages stand for nothing."""
    if mover := (runner := worker.runner).mover:
        digests = runner.adapters.digests if runner.adapters else {}
        worker.tiers = LowerTiers(mover, worker.scheduler, runner.model.config, group, digests)


def _open_stores(settings: ModelSettings) -> list[PrefixStore]:
    stores: list[PrefixStore] = []
    max_bytes = int(settings.max_cache_gb * GIB)
    if settings.cache_dir:
        stores.append(disk := DiskStore(settings.cache_dir, max_bytes))
        try:
            disk.prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass
                raise StartupError(
                    f"--cache-dir: cannot use {disk.folder} ({error.strerror}): name another folder"
                ) from None
    if settings.cache_url:
        try:
            from sapwood.worker.tiers.remote import RemoteStore

            stores.append(RemoteStore(settings.cache_url, max_bytes))
        except ImportError:
            raise StartupError("--cache-url: pip install 'sapwood[valkey]'") from None
        except ValueError:  # whose text may quote the password
            raise StartupError(
                "--cache-url: must be like valkey://:PASSWORD@HOST:6379/0, or begin with "
                "valkeys://, redis://, rediss:// or unix://"
            ) from None
    return stores
