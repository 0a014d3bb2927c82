"""Reports how much a backend has compiled, and warns of recompilation and of CPU fallbacks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from simclr import log
from simclr.distributed.backends.base import Backend
from simclr.distributed.launch.signals import withheld_from_new_processes

# The first steps with new shapes, and a job's first evaluation, may compile for long.
COMPILING_STEPS, COMPILING_SECONDS = 3, 2 * 3600


class CompileWatch:
    def __init__(self, compiles: bool, backend: Backend) -> None:
        self._compiles = compiles
        self._backend = backend
        self._steps = self._evaluations = self._graphs = self._late_graphs = 0
        self._warn_at = 1  # The next warning comes at this many late graphs.
        self._alike = 0  # This counts the steps in a row with the same shapes.
        self._fallbacks: set[str] = set()

    @contextmanager
    def step(self, new_shapes: bool = False) -> Iterator[None]:
        self._steps += 1
        self._alike = 1 if new_shapes else self._alike + 1
        with self._watching(expected=self._alike <= COMPILING_STEPS):
            yield
        if self._steps == COMPILING_STEPS and self._graphs:
            log.info(f"Compiled {self._graphs} graphs in the first {self._steps} steps.")

    def evaluation(self, new_shapes: bool = False) -> AbstractContextManager[None]:
        self._evaluations += 1
        return self._watching(expected=self._evaluations == 1 or new_shapes)

    @contextmanager
    def _watching(self, expected: bool) -> Iterator[None]:
        """Give the work in this block time to compile if that is `expected`, and warn if not."""
        if expected and self._compiles:
            watchdog = self._backend.host.watchdog
            # Compilers are child processes, which a stop signal to the whole job would kill.
            with watchdog.allowing(COMPILING_SECONDS), withheld_from_new_processes():
                yield
        else:
            yield
        if self._backend.rank:  # All ranks run the same graphs, so rank 0 reports for them.
            return
        graphs, fallbacks = self._backend.compilations()
        self._late_graphs += 0 if expected else graphs - self._graphs
        self._graphs = graphs
        if self._late_graphs >= self._warn_at:
            self._warn_at = 10 * self._late_graphs
            log.warning(
                f"Compiling goes on: {self._late_graphs} of {graphs} graphs came after the start. "
                "Some shape or constant changes between steps. Try a plain ViT with muon or adamw."
            )
        if new := set(fallbacks) - self._fallbacks:
            self._fallbacks |= new
            log.warning(
                f"These operations fall back to the CPU, which is slow: {', '.join(sorted(new))}. "
                "Try a plain ViT with muon or adamw."
            )
