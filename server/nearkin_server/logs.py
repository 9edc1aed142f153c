"""The server's log: one line for each event, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime


class _Formatter(logging.Formatter):
    """Writes an event and its `fields` as one line."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message, fields = record.getMessage(), dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self.as_json:
            return json.dumps(
                {"time": time, "level": record.levelname, "message": message} | fields
            )
        # Escaped, so that a name cannot forge a line or steer a terminal.
        message = message if message.isprintable() else json.dumps(message)
        pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        return " ".join([time, record.levelname, message, *pairs])


def is_json() -> bool:
    formatters = [handler.formatter for handler in logging.getLogger().handlers]
    return any(isinstance(own, _Formatter) and own.as_json for own in formatters)


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("nearkin_server").setLevel(logging.INFO)
