"""`python -m pipeline.cache` shows what the disk cache holds, and `--clear` empties it."""

import argparse
from collections.abc import Sequence

from pipeline.targets import cache


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pipeline.cache",
        description="Shows what the disk cache holds.",
        epilog="PIPELINE_CACHE_DIR moves the cache, and PIPELINE_CACHE_MB bounds its size.",
    )
    parser.add_argument("--clear", action="store_true", help="remove every entry first")
    clears = parser.parse_args(arguments).clear
    if clears:
        cache.trim(0)
    files = cache.files()
    print(f"{cache.directory()} (at most {cache.limit() / 2**20:g} MB)")
    for kind in cache.KINDS:
        sizes = [file.size for file in files if file.path.parent.name == kind]
        print(f"  {kind:<10}{len(sizes):>7} entries{sum(sizes) / 2**20:>10.1f} MB")
    if clears and files:
        parser.exit(1, "error: these entries could not be removed\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
