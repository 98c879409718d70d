"""`python -m sapwood.srt.flush_cache`: empties a running server's prefix cache."""

import argparse
import sys

from sapwood.lang.backend.http import HttpClient, StatusError

_MARGIN_S = 60
_MAX_SHOWN = 1000


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sapwood.srt.flush_cache")
    parser.add_argument("--url", default="http://localhost:30000", help="[%(default)s]")
    parser.add_argument("--api-key", help="The server's key for management.")
    parser.add_argument("--timeout", type=float, default=0, help="Seconds to wait for requests.")
    args = parser.parse_args()
    url = args.url if "://" in args.url else f"http://{args.url}"
    try:
        connection = HttpClient(url, args.timeout + _MARGIN_S)
        reply = connection.chunks("POST", f"/flush_cache?timeout={args.timeout}", args.api_key)
        print(next(reply, b"")[:_MAX_SHOWN].decode(errors="replace").strip())
        return 0
    except StatusError as error:
        problem = f"the server answered {error.status}: {str(error)[:_MAX_SHOWN].strip()}"
    except (ConnectionError, ValueError) as error:
        problem = str(error).replace("base_url", "--url", 1)
    print("sapwood:", problem, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
