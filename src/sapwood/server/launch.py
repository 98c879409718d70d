"""A server's life: claim the port, start the engine, warm up, serve, stop."""

import importlib
import logging
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from sapwood.engine.replicas.node import run_node
from sapwood.protocol.errors import StartupError
from sapwood.protocol.settings import ModelSettings, ServerArgs, ServerSettings
from sapwood.server.admin.collector import exporter_to
from sapwood.server.banner import show_banner
from sapwood.server.catalog.catalog import Catalog
from sapwood.server.http.access_log import configure_logging
from sapwood.server.http.exposure import is_loopback, is_management_private
from sapwood.server.interrupts import interrupting
from sapwood.server.lobby import Lobby
from sapwood.storage.store import check_folder

logger = logging.getLogger(__name__)


def launch_server(server_args: ServerArgs, pipe_finish_writer: Connection | None = None) -> None:
    """Serves until SIGINT or SIGTERM. Raises StartupError, or WorkerError for a lost worker.

    `pipe_finish_writer` is sent "ready", or the traceback of what prevented that.
    """
    report = pipe_finish_writer.send if pipe_finish_writer else lambda _: None
    try:
        run_server([server_args], on_ready=lambda: report("ready"))
    except Exception:
        report(traceback.format_exc())
        raise


def run_server(models: Sequence[ServerArgs], on_ready: Callable[[], None] = lambda: None) -> None:
    """The server's own settings are those of the first."""
    with suppress(KeyboardInterrupt), interrupting():
        halves = [each.split() for each in models]
        _run(halves[0][0], [model for _, model in halves], on_ready)


def _run(
    settings: ServerSettings, models: list[ModelSettings], on_ready: Callable[[], None]
) -> None:
    start_s = time.monotonic()
    configure_logging(settings)
    catalog = Catalog(settings, models)
    if models[0].node_rank:  # only the first machine serves
        run_node(models[0])
        return
    _check_certificate(settings)
    if settings.enable_weight_updates and not is_management_private(settings):
        raise StartupError(
            "--enable-weight-updates: other machines reach this server, so give --admin-api-key"
        )
    _check_folders(settings, models)
    if settings.has_traces:
        exporter_to(settings.otlp_traces_endpoint).shutdown()
    if not settings.disable_storage:
        check_folder(settings.file_storage_path)
    # The routes take a while to import, and this thread is about to wait for the worker.
    with _listen(settings.host, settings.port) as listener, _importing("sapwood.server.serving"):
        settings = settings.replace(port=listener.getsockname()[1])
        if not (settings.api_key or is_loopback(listener.getsockname()[0])):
            logger.warning("Other machines can use this server without a key: see --api-key")

        def announce() -> None:
            show_banner(settings, catalog, time.monotonic() - start_s)
            on_ready()

        try:
            with closing(Lobby(settings)) as lobby:
                with lobby.attended(listener):
                    catalog.open()
                    from sapwood.server.serving import serve
                serve(settings, catalog, listener, lobby, announce)
        finally:
            catalog.shutdown()


@contextmanager
def _importing(module: str) -> Iterator[None]:
    thread = threading.Thread(target=importlib.import_module, args=[module])
    thread.start()
    try:
        yield
    finally:
        thread.join()  # some imports fail once the interpreter has begun to exit


def _listen(host: str, port: int) -> socket.socket:
    """Only listening excludes a second server."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        reason = str(error).partition(" (while")[0].rpartition("] ")[2]
        raise StartupError(
            f"cannot listen on port {port} of {host!r} ({reason}): change --port or --host"
        ) from error


def _check_certificate(settings: ServerSettings) -> None:
    """uvicorn would find a fault only after the model has loaded, or ask for a password."""
    if not settings.ssl_certfile:
        return
    import ssl

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except (OSError, ValueError) as error:
        raise StartupError(
            "--ssl-certfile and --ssl-keyfile must name a PEM certificate and its unencrypted "
            f"private key ({error})"
        ) from error


def _check_folders(settings: ServerSettings, models: list[ModelSettings]) -> None:
    """Otherwise a mistyped one would show only in some client's refusal."""
    named = [("--load-dirs", each) for each in settings.load_dirs]
    named += [("--allowed-local-media-path", x.allowed_local_media_path or ".") for x in models]
    for flag, name in named:
        if not Path(name).expanduser().is_dir():
            raise StartupError(f"{flag}: {name!r} is not a folder")
    if settings.profile_dir:
        folder = Path(settings.profile_dir).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--profile-dir: cannot make {folder} ({error.strerror})") from None
