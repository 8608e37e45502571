"""Cuts the answers of measure.py down to the fixture of the tests.

python benchmarks/hardware/sample.py answers.json.gz tests/data/hardware.json.gz
"""

import gzip
import json
import sys
from pathlib import Path

ROWS = 64  # two warps


def main(source, target):
    answers = json.loads(gzip.decompress(source.read_bytes()))
    for probe in answers["integers"]:
        del probe["rows"][ROWS:]
    target.write_bytes(gzip.compress(json.dumps(answers, separators=(",", ":")).encode(), mtime=0))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
