"""`python -m workbench`."""

import sys

from workbench.cli import program

if __name__ == "__main__":
    sys.exit(program())
