"""What `torch.compiler.save_cache_artifacts` and `load_cache_artifacts` ask of a cache."""

from collections.abc import Callable
from functools import partial

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

Handler = Callable[[str, bytes], None]  # of an artifact's key and content


def recorder(name: str, load: Handler) -> Handler:
    """Declares a type of artifact, and returns the function that adds one to those to be saved."""

    @CacheArtifactFactory.register
    class Artifact(CacheArtifact):
        @staticmethod
        def type() -> str:
            return name

        def populate_cache(self) -> None:
            load(self.key, self.content)

    return partial(CacheArtifactManager.record_artifact, name)
