"""`python -m hccl4py` is the `hccl4py` command."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
