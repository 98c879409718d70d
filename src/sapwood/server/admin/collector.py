"""Where traces go. This loads without the extra, so that a start can be refused at once."""

import os
from importlib import import_module
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from sapwood.protocol.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}


def exporter_to(endpoint: str | None) -> "SpanExporter":
    """It connects only to send. Without an endpoint it reads OpenTelemetry's own variables."""
    variable = next(filter(os.environ.get, _VARIABLES), None)
    protocol = os.environ[variable] if variable else "grpc"
    if protocol not in _PACKAGES:
        raise StartupError(f"{variable}: must be {' or '.join(_PACKAGES)}")
    url = endpoint and _url(endpoint, "/v1/traces" * (protocol != "grpc"))
    try:
        module = import_module(
            f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.trace_exporter"
        )
    except ImportError:
        raise StartupError("traces need an extra: pip install 'sapwood[tracing]'") from None
    exporter: SpanExporter = module.OTLPSpanExporter(url)
    return exporter


def _url(endpoint: str, usual_path: str) -> str:
    """`host:port` has no TLS, as in SGLang."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or usual_path).geturl()
    except ValueError:
        pass
    raise StartupError("--otlp-traces-endpoint: give host:port, or an http or https URL")
