"""Does memory stay flat over a long run? Trains a very small MAE on a folder, and reads the resident size on the way.

python benchmarks/endurance.py FOLDER --steps 10000
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL = "--input_size 32 --embed_dim 24 --depth 1 --decoder_embed_dim 16 --decoder_depth 1 --global_batch_size 4"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    every = str(max(1, options.steps // 10))
    with tempfile.TemporaryDirectory() as run:
        words = [*SMALL.split(), "--data_path", options.folder, "--output", run, "--max_steps", str(options.steps)]
        words += ["--print_freq", every, "--checkpoint_steps", every, "--eval_every", "0"]
        command = [sys.executable, "-m", "maskwork", "pretrain", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout or ():
                if line.startswith("step"):
                    pages = int(Path(f"/proc/{job.pid}/statm").read_text().split()[1])
                    print(f"step {line.split()[1]}: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB", flush=True)
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()
