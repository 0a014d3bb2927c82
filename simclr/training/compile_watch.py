"""Reports how much a backend has compiled, and warns of recompilation and of CPU fallbacks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from simclr import log
from simclr.distributed.backends.base import Backend
from simclr.distributed.launch.signals import withheld_from_new_processes

# The first steps with new shapes, and a job's first evaluation, may compile for long.
COMPILING_STEPS, COMPILING_SECONDS = 3, 2 * 3600


class CompileWatch:
    def __init__(self, compiles: bool, backend: Backend) -> None:
        self._patience = COMPILING_SECONDS if compiles else 0
        self._backend = backend
        self._steps = self._evaluations = self._graphs = self._late_graphs = 0
        self._warn_at = 1  # The next warning comes at this many late graphs.
        self._alike = 0  # This counts the steps in a row with the same shapes.
        self._fallbacks: set[str] = set()

    @contextmanager
    def step(self, new_shapes: bool = False) -> Iterator[None]:
        self._steps += 1
        self._alike = 1 if new_shapes else self._alike + 1
        early = self._alike <= COMPILING_STEPS
        with self._patiently() if early and self._patience else nullcontext():
            yield
        self._look(expected=early)
        if self._steps == COMPILING_STEPS and self._graphs:
            log.info(f"Compiled {self._graphs} graphs in the first {self._steps} steps.")

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        self._evaluations += 1
        early = self._evaluations == 1
        with self._patiently() if early and self._patience else nullcontext():
            yield
        self._look(expected=early)

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        # Compilers are child processes, which a stop signal to the whole job would kill.
        with self._backend.host.watchdog.allowing(self._patience), withheld_from_new_processes():
            yield

    def _look(self, expected: bool) -> None:
        if self._backend.rank:  # All ranks run the same graphs, so rank 0 reports for them.
            return
        graphs, fallbacks = self._backend.compilations()
        self._late_graphs += 0 if expected else graphs - self._graphs
        self._graphs = graphs
        if self._late_graphs >= self._warn_at:
            self._warn_at = 10 * self._late_graphs
            log.warning(
                f"Compiling goes on: {graphs} graphs so far, {self._late_graphs} of them late. "
                "Some shape or constant changes between steps. Try a plain ViT with muon or adamw."
            )
        if new := set(fallbacks) - self._fallbacks:
            self._fallbacks |= new
            log.warning(
                f"These operations fall back to the CPU, which is slow: {', '.join(sorted(new))}. "
                "Try a plain ViT with muon or adamw."
            )
