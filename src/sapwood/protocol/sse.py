"""Reads server-sent events as the APIs of models send them: one `data:` line for each."""

DONE = b"[DONE]"


class SseReader:
    """Only LF ends a line. A library that splits text also cuts at U+2028, which JSON may hold."""

    def __init__(self) -> None:
        self._unfinished_line = bytearray()

    def feed(self, chunk: bytes) -> list[bytearray]:
        """The data of the events that `chunk` completes."""
        self._unfinished_line += chunk
        if b"\n" not in chunk:  # or a long line would be searched again for each of its chunks
            return []
        *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
        return [data for line in lines if line.startswith(b"data:") and (data := line[5:].strip())]
