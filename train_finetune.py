"""The same as `maskwork finetune`."""

import sys

from maskwork.cli import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
