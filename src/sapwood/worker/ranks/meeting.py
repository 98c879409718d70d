"""Forms a group. Ranks of one machine are born linked, and others call rank 0. Loads no torch."""

import logging
import socket
import time
from contextlib import suppress

import msgspec

from sapwood.protocol.channel import Channel
from sapwood.protocol.errors import StartupError
from sapwood.protocol.messages import Failed
from sapwood.protocol.settings import ModelSettings, options
from sapwood.version import __version__
from sapwood.worker.ranks.group import RankGroup

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
# A machine keeps these settings of its own, and takes the rest from the first.
_OWN = {"model_path", "download_dir", "base_gpu_id", "gpu_id_step", "node_rank", "log_level"}
# These may differ too, and mean nothing to a rank that has joined.
_UNUSED = {"dist_init_addr", "tokenizer_path", "served_model_name", "host", "port"}
# These change the answers, so the first machine's value does not simply overrule another.
_DECISIVE = {
    *("revision", "load_format", "dtype", "json_model_override_args", "is_embedding"),
    *("quantization", "torchao_config", "kv_cache_dtype", "enable_deterministic_inference"),
}
_MAX_HELLO_BYTES = 256
_HELLO_WAIT_S = 5.0
_RETRY_S = 0.5
_SILENCE_S = 10  # after which a machine counts as lost


class _Hello(msgspec.Struct):
    rank: int
    version: str
    tp_size: int
    nnodes: int


class _Welcome(msgspec.Struct, tag=True):
    settings: ModelSettings
    address: str  # rank 0's


def meet(
    settings: ModelSettings, rank: int, links: list[Channel]
) -> tuple[RankGroup, ModelSettings]:
    """`links` are those within the first machine. Also gives the settings that this rank runs."""
    if rank == 0:
        remote = _admit(settings, len(links) + 1) if settings.nnodes > 1 else []
        address = remote[0].connection.getsockname()[0] if remote else _LOOPBACK
        group = RankGroup(rank, settings.tp_size, links + remote, address, address)
        group.send(_Welcome(settings, address))
        return group, settings
    link = links[0] if links else _call(settings, rank)
    try:
        welcome = link.receive(_Welcome | Failed)
    except (EOFError, OSError, msgspec.DecodeError):
        raise StartupError("rank 0 has gone: see the first machine's log") from None
    if isinstance(welcome, Failed):
        raise StartupError(welcome.message)
    if links:
        return RankGroup(rank, settings.tp_size, links, welcome.address, welcome.address), settings
    address, home = link.connection.getsockname()[0], link.connection.getpeername()[0]
    return RankGroup(rank, settings.tp_size, [link], address, home), _adopt(
        welcome.settings, settings
    )


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=256)


def _admit(settings: ModelSettings, first_rank: int) -> list[Channel]:
    """The links to the ranks of the other machines, in order."""
    try:
        listener = listen(*_split(settings))
    except OSError as error:
        raise StartupError(
            f"cannot listen on --dist-init-addr {settings.dist_init_addr} ({error.strerror}): "
            "give an address of the first machine, and a free port"
        ) from None
    logger.info("Waiting for the other machines at %s", settings.dist_init_addr)
    wanted, deadline_s = range(first_rank, settings.tp_size), _deadline(settings)
    links: dict[int, Channel] = {}
    with listener:
        while missing := [rank for rank in wanted if rank not in links]:
            if (left_s := deadline_s - time.monotonic()) <= 0:
                raise StartupError(
                    f"the machine with --node-rank {missing[0] // first_rank} did not join within "
                    f"{settings.dist_timeout} s: start it, or raise --dist-timeout"
                )
            listener.settimeout(left_s)
            with suppress(OSError, EOFError, msgspec.DecodeError):  # a stranger costs nothing
                hello, link = _greet(listener.accept()[0])
                # A rank that waits is silent, so one that can be read has hung up.
                links = {rank: each for rank, each in links.items() if not each.has_message()}
                if problem := _objection(hello, settings, wanted, links):
                    link.send(Failed(problem))
                    link.connection.close()
                else:
                    links[hello.rank] = link
    return [links[rank] for rank in wanted]


def _greet(connection: socket.socket) -> tuple[_Hello, Channel]:
    """A caller sends one short message in one piece, and then waits."""
    try:
        connection.settimeout(_HELLO_WAIT_S)
        hello = msgspec.msgpack.decode(connection.recv(_MAX_HELLO_BYTES), type=_Hello)
        return hello, _link(connection)
    except Exception:
        connection.close()
        raise


def _objection(
    hello: _Hello, settings: ModelSettings, wanted: range, links: dict[int, Channel]
) -> str | None:
    if hello.version != __version__:
        return f"the first machine runs Sapwood {__version__}: install the same on all"
    if (hello.tp_size, hello.nnodes) != (settings.tp_size, settings.nnodes):
        return (
            f"the first machine has --tp-size {settings.tp_size} --nnodes {settings.nnodes}: "
            "give the same on all"
        )
    if hello.rank in links or hello.rank not in wanted:
        return "another machine has joined with this --node-rank: give each its own"
    return None


def _call(settings: ModelSettings, rank: int) -> Channel:
    address, deadline_s = _split(settings), _deadline(settings)
    hello = msgspec.msgpack.encode(_Hello(rank, __version__, settings.tp_size, settings.nnodes))
    while True:
        try:
            connection = socket.create_connection(address, _HELLO_WAIT_S)
            connection.sendall(hello)
            return _link(connection)
        except OSError as error:
            if time.monotonic() > deadline_s:
                raise StartupError(
                    f"nothing answered at --dist-init-addr {settings.dist_init_addr} within "
                    f"{settings.dist_timeout} s ({error}): start the first machine, or raise "
                    "--dist-timeout"
                ) from None
            time.sleep(_RETRY_S)


def _link(connection: socket.socket) -> Channel:
    """A machine that loses its power or its cable closes nothing, so the system probes it."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", 1),
        ("TCP_KEEPALIVE", 1),  # its name on macOS
        ("TCP_KEEPINTVL", 1),
        ("TCP_KEEPCNT", _SILENCE_S),
        ("TCP_USER_TIMEOUT", 1000 * _SILENCE_S),
    ):
        if hasattr(socket, name):  # no system has them all
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Channel(connection)


def _adopt(first: ModelSettings, own: ModelSettings) -> ModelSettings:
    for option in options(ModelSettings):
        if option.name not in _OWN | _UNUSED and getattr(own, option.name) not in (
            option.default,
            getattr(first, option.name),
        ):
            if option.name in _DECISIVE:
                raise StartupError(f"{option.flags[0]} differs on the first machine: drop it here")
            logger.warning("%s differs on the first machine, whose value counts", option.flags[0])
    return first.replace(**{name: getattr(own, name) for name in _OWN})


def _split(settings: ModelSettings) -> tuple[str, int]:
    host, _, port = (settings.dist_init_addr or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise StartupError(f"--dist-init-addr {settings.dist_init_addr}: write it as host:port")
    return host.strip("[]"), int(port)


def _deadline(settings: ModelSettings) -> float:
    return time.monotonic() + settings.dist_timeout
