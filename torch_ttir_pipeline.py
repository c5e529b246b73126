"""What `torch.compile(backend="pipeline")` loads.

It stands outside the package, because a user's own `pipeline.py` would hide all that is inside.
"""

from importlib.util import find_spec
from pathlib import Path


def _require_the_package() -> None:
    """Looks without importing, which would run the user's file."""
    found = find_spec("pipeline")
    if found and not (found.origin and Path(found.origin).with_name("torch_private").is_dir()):
        place = found.origin or next(iter(found.submodule_search_locations or ()), "a module")
        raise ImportError(
            f"{place} hides the package 'pipeline', which holds the backend of that name: "
            "give it another name"
        )


_require_the_package()

from pipeline import collector  # noqa: E402

with collector.paused():
    from pipeline.frontend.backend import backend as backend
