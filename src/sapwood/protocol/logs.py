"""The two forms of the log, which every process of a server shares."""

import json
import logging
from datetime import UTC, datetime

FIELDS = "fields"  # the key of a record's `extra` whose dict JSON shows beside the message


class JsonFormatter(logging.Formatter):
    """One object on one line, in ASCII."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **vars(record).get(FIELDS, {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_to_stderr(log_format: str, text: str = "%(asctime)s %(levelname)s %(message)s") -> None:
    """Does nothing in a program that has set up its own logging."""
    handler = logging.StreamHandler()
    is_json = log_format == "json"
    handler.setFormatter(JsonFormatter() if is_json else logging.Formatter(text, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    if is_json:
        logging.captureWarnings(True)
