#!/usr/bin/env python3
"""`pipeline-opt`, run from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from pipeline.opt import main

    sys.exit(main())
