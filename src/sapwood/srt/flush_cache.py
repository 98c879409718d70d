"""`python -m sapwood.srt.flush_cache`: empties a running server's prefix cache."""

import argparse
import http.client
import sys
from urllib.parse import urlsplit

_MARGIN_S = 60


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sapwood.srt.flush_cache")
    parser.add_argument("--url", default="http://localhost:30000", help="[%(default)s]")
    parser.add_argument("--api-key", help="The server's key for management.")
    parser.add_argument("--timeout", type=float, default=0, help="Seconds to wait for requests.")
    args = parser.parse_args()
    try:
        status, text = _flush(args.url, args.api_key, args.timeout)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = error if isinstance(error, OSError) else "check --url and --api-key"
        print(f"sapwood: cannot reach {args.url}: {reason}", file=sys.stderr)
        return 1
    if status != http.HTTPStatus.OK:
        print(f"sapwood: the server answered {status}: {text}", file=sys.stderr)
        return 1
    print(text)
    return 0


def _flush(url: str, key: str | None, timeout_s: float) -> tuple[int, str]:
    """Unlike urllib, this takes the key to no proxy and after no redirect."""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=timeout_s + _MARGIN_S)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    path = f"{parts.path.rstrip('/')}/flush_cache?timeout={timeout_s}"
    connection.request("POST", path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read(1000).decode(errors="replace").strip()


if __name__ == "__main__":
    sys.exit(main())
