"""The log's line for each HTTP request."""

import logging
from urllib.parse import quote

from sapwood.protocol.logs import FIELDS, log_to_stderr
from sapwood.protocol.settings import ServerSettings
from sapwood.server.http.exchange import Exchange, current_exchange

logger = logging.getLogger("sapwood.http")

_MAX_PATH_CHARACTERS, _MAX_REASON_CHARACTERS = 200, 400
_LINE = "%(method)s %(path)s %(status)d in %(latency_ms).1f ms from %(client)s, id %(request_id)s"
_POLLED = "/page/state"  # by the live page


def configure_logging(settings: ServerSettings) -> None:
    log_to_stderr(settings.log_format)
    for handler in logging.getLogger().handlers:
        handler.addFilter(_name_request)
    http_level = logging.getLevelNamesMapping()[
        (settings.log_level_http or settings.log_level).upper()
    ]
    logging.getLogger("sapwood").setLevel(settings.log_level.upper())
    logger.setLevel(http_level)
    # Below a warning, this logger only narrates starting and stopping.
    logging.getLogger("uvicorn.error").setLevel(max(http_level, logging.WARNING))


def log_exchange(exchange: Exchange) -> None:
    """Without the URL's query, where some clients put their key."""
    status, scope = exchange.status, exchange.scope
    level = logging.WARNING if status >= 500 else logging.INFO
    if not logger.isEnabledFor(level) or (status == 200 and exchange.route == _POLLED):
        return
    fields = {
        "request_id": exchange.id,
        "client": client[0] if (client := scope.get("client")) else "-",
        "method": scope.get("method", "-"),
        "path": quote(scope.get("path", "-")[:_MAX_PATH_CHARACTERS], "/:", errors="replace"),
        "route": exchange.route,
        "status": status,
        "latency_ms": round(1e3 * (exchange.latency_s or 0), 1),
    }
    line = _LINE
    if exchange.reason:
        fields["reason"] = exchange.reason[:_MAX_REASON_CHARACTERS]
        line += ": %(reason)a"
    logger.log(level, line, fields, extra={FIELDS: fields})


def _name_request(record: logging.LogRecord) -> bool:
    if exchange := current_exchange():
        vars(record).setdefault(FIELDS, {"request_id": exchange.id})
    return True
