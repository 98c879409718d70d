"""`python -m sapwood.launch_server` is SGLang's spelling of `sapwood serve`."""

import sys

from sapwood.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
