"""`maskwork finetune`, with the flags of Graphcore's and Meta's tools as well."""

import sys

from maskwork.cli.graphcore import main

if __name__ == "__main__":
    sys.exit(main("finetune"))
