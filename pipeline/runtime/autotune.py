"""`mode="max-autotune"`: times a kernel's schedules at a variant's first launch.

The trials write to copies, so they harm neither a mutated input nor the target of an atomic.
"""

import logging
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from pipeline import progress
from pipeline.dialects.kern import ALIGNMENT
from pipeline.errors import InternalError, PipelineError
from pipeline.runtime import cuda, tensors
from pipeline.runtime.kernel import Kernel, Situation, Variant, assemble
from pipeline.targets import cache
from pipeline.targets.target import describe

log = logging.getLogger(__name__)

_ROUNDS = 11
_MARGIN = 0.985  # a smaller gain over the default schedule is noise
_MOST_REMEMBERED = 1024

_lock = threading.Lock()  # trials that overlap would time each other


class Tuner(set[Any]):
    """The keys of `launches` whose schedule is settled."""

    def __init__(self, launches: cuda.Launches) -> None:
        self.launches = launches

    def tune(self, key: Any, owners: Sequence[torch.Tensor], arguments: Sequence[Any]) -> None:
        """`owners` has, for each pointer among the `arguments`, a tensor on the same storage."""
        if cuda.is_capturing():
            return
        kernel = self.launches.kernel
        situation = facts, _ = kernel.situation_of(arguments)
        with _lock:
            if situation not in kernel.tuned:
                try:
                    best = self._best(situation, owners, arguments)
                except torch.OutOfMemoryError:
                    log.info("%s is not tuned: there is no memory for the trials", kernel.name)
                    best = kernel.variant(facts)
                if best is None:
                    return
                kernel.tuned[situation] = best
                if not kernel.keyed:
                    kernel.variants[facts] = best
                kernel.candidates.pop(situation, None)
            self.launches.pop(key, None)
            if len(self) >= _MOST_REMEMBERED:
                self.clear()
            self.add(key)

    def _best(
        self, situation: Situation, owners: Sequence[torch.Tensor], arguments: Sequence[Any]
    ) -> Variant | None:
        kernel, device = self.launches.kernel, self.launches.device
        if min(kernel.variant_for(arguments).grid_for(arguments)) <= 0:
            return None
        key, candidates = _key(kernel, situation, device), _candidates(kernel, situation, device)
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        _assemble(candidates.values(), device)
        trial = Trial(kernel, owners, arguments)
        launches, reasons = {}, []
        for rank, variant in candidates.items():
            try:
                launch = self.launches.launch_of(variant, arguments)
                trial.reset()
                self.launches.start(launch, trial.arguments)
                launches[rank] = launch
            except PipelineError as reason:  # such as too many registers for its threads
                reasons.append(reason)
                _left_out(kernel, rank, reason)
        if not launches:
            raise reasons[0]
        times = dict(zip(launches, times_of(self.launches, list(launches.values()), trial)))
        best = min(times, key=lambda rank: times[rank] / (_MARGIN if rank else 1))
        log.info("%s takes schedule %d; the times in ms were %s", kernel.name, best, times)
        cache.write("schedules", key, str(best).encode())
        return candidates[best]


def prepare(kernels: Iterable[Kernel], device: int) -> None:
    """Compiles the candidates of all `kernels` together, which keeps more workers busy."""

    def variants() -> Iterator[Variant]:
        for kernel in kernels:
            example = kernel.example_facts, ()
            if kernel.alternatives and not kernel.keyed and example not in kernel.tuned:
                progress.note(f"other schedules of {kernel.name}")
                yield from _candidates(kernel, example, device).values()

    _assemble(variants(), device)


def time_launch(
    launches: cuda.Launches, owners: Sequence[torch.Tensor], arguments: Sequence[Any]
) -> float | None:
    """The milliseconds that one launch takes from a cold L2; None if its grid is empty."""
    variant = launches.kernel.variant_for(arguments)
    if min(variant.grid_for(arguments)) <= 0:
        return None
    launch, trial = (
        launches.launch_of(variant, arguments),
        Trial(launches.kernel, owners, arguments),
    )
    with _lock:
        return times_of(launches, [launch], trial)[0]


def _left_out(kernel: Kernel, rank: int, reason: PipelineError) -> None:
    level = logging.WARNING if isinstance(reason, InternalError) else logging.INFO
    log.log(level, "schedule %d of %s is left out: %s", rank, kernel.name, reason)


def _assemble(variants: Iterable[Variant], device: int) -> None:
    with suppress(PipelineError):  # the trial finds out which one Triton refuses
        assemble(variants, cuda.target_of(device))


def _key(kernel: Kernel, situation: Situation, device: int) -> str:
    facts, values = situation
    first = _identity(kernel.variant(facts))
    return cache.key_of(first, kernel.configs, values, cuda.name_of(device))


def _identity(variant: Variant) -> tuple[Any, ...]:
    return variant.ttir, variant.warps, str(variant.grid), variant.options, variant.sources


def _candidates(kernel: Kernel, situation: Situation, device: int) -> dict[int, Variant]:
    """The distinct variants by their rank; only the winner, if the cache knows it."""
    if situation not in kernel.candidates:
        facts, _ = situation
        first = kernel.variant(facts)
        known = cache.read("schedules", _key(kernel, situation, device))
        ranks = [int(known)] if known else range(1 + len(kernel.alternatives))
        distinct: dict[Any, tuple[int, Variant]] = {}
        for rank in ranks:
            try:
                variant = kernel.alternatives[rank - 1](facts) if rank else first
                distinct.setdefault(_identity(variant), (rank, variant))
            except PipelineError as reason:
                _left_out(kernel, rank, reason)
        kernel.candidates[situation] = dict(distinct.values()) or {0: first}
    return kernel.candidates[situation]


class Trial:
    """A launch's arguments, with a copy in place of each storage that the kernel writes."""

    def __init__(
        self, kernel: Kernel, owners: Sequence[torch.Tensor], arguments: Sequence[Any]
    ) -> None:
        self.copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for number in kernel.written:
            original = tensors.bytes_of(owners[number].untyped_storage())
            start, size = original.data_ptr(), len(original)
            if start not in self.copies or size > len(self.copies[start][0]):
                room = original.new_empty(size + ALIGNMENT)
                self.copies[start] = room[(start - room.data_ptr()) % ALIGNMENT :][:size], original
        self.arguments = list(arguments)
        for number, owner in enumerate(owners):
            if (start := owner.untyped_storage().data_ptr()) in self.copies:
                self.arguments[number] += self.copies[start][0].data_ptr() - start

    def reset(self) -> None:
        """Every run sees the real values, which may be indices."""
        for copy, original in self.copies.values():
            copy.copy_(original)


def times_of(
    launcher: cuda.Launches, launches: list[cuda.Launch], trial: Trial, rounds: int = _ROUNDS
) -> list[float]:
    """The median time of each launch, in milliseconds, from a cold L2."""
    starts = [partial(launcher.start, launch, trial.arguments) for launch in launches]
    return cold_times(launcher.device, starts, trial.reset, rounds)


def cold_times(
    device: int,
    actions: Sequence[Callable[[], object]],
    reset: Callable[[], None] = lambda: None,
    rounds: int = _ROUNDS,
) -> list[float]:
    """The same for any work that goes to the current stream of a GPU."""
    # Reading this leaves no dirty line in L2, and lets the host queue a launch well ahead.
    size = max(4 * describe(cuda.target_of(device)).l2_bytes, 128 << 20)
    other_data = torch.zeros(size // 4, dtype=torch.float32, device=f"cuda:{device}")
    stream = torch.cuda.current_stream(device)
    spans: list[list[Any]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, events in zip(actions, spans):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            reset()
            other_data.sum()
            start.record(stream)
            action()
            end.record(stream)
            events.append((start, end))
    stream.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in each) for each in spans]
