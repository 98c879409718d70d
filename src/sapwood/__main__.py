"""`python -m sapwood` is the `sapwood` command."""

import sys

from sapwood.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
