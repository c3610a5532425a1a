"""The same as `maskwork pretrain`."""

import sys

from maskwork.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
