"""Spreading kernels over threads, within the limits that the user has set."""

import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import joblib
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller sees it)
from threadpoolctl import ThreadpoolController

# Chunks of about this many arithmetic steps take a few tenths of a millisecond, ten times a thread dispatch.
_CHUNK_COST = 2**21
_MAX_CHUNKS = 128


class _BlasThreadLimiter:
    """Holds BLAS to one thread while any fit runs: its idle threads spin on the cores that our kernels need."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._borrowers = 0
        self._counts: list[int] = []
        self._threads = 1

    @contextmanager
    def limit_threads(self) -> Iterator[int]:
        """Yield the number of threads that the user allowed BLAS and, in this thread, OpenMP."""
        blas, openmp = (_controller().select(user_api=api) for api in ("blas", "openmp"))
        with self._lock:
            if not self._borrowers:
                self._counts = [library.num_threads for library in blas.lib_controllers]
                self._threads = min(self._counts, default=_cores())
                _set_threads(blas, [1] * len(self._counts))
            self._borrowers += 1
        try:
            yield min([self._threads, *(library["num_threads"] for library in openmp.info())])
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers:
                    _set_threads(blas, self._counts)


def _set_threads(blas: ThreadpoolController, counts: list[int]) -> None:
    for library, count in zip(blas.lib_controllers, counts, strict=True):
        # From 3.8, threadpoolctl's public setter ignores every thread but the first that used it.
        getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


_sharing_tasks = contextvars.ContextVar("sharing_tasks", default=1)
_blas = _BlasThreadLimiter()
_controller = functools.cache(ThreadpoolController)
_cores = functools.cache(joblib.cpu_count)


class Workers:
    """The threads of one fit. Outside ``open_pool`` the calling thread does all the work."""

    def __init__(self, n_jobs: int | None) -> None:
        self.count = 1
        self._n_jobs = n_jobs
        self._pool: ThreadPoolExecutor | None = None

    @contextmanager
    def open_pool(self) -> Iterator[None]:
        with _blas.limit_threads() as allowed, ThreadPoolExecutor(_cores(), "spectral_gpu") as pool:
            outer = self.count, self._pool
            self.count = self._choose_count(allowed)
            self._pool = pool
            try:
                yield
            finally:
                self.count, self._pool = outer

    def _choose_count(self, allowed: int) -> int:
        if self._n_jobs is not None:
            return max(1, min(_cores(), self._n_jobs if self._n_jobs > 0 else _cores() + 1 + self._n_jobs))
        settings = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
        return max(1, min(allowed, _cores(), *(int(value) for value in settings if value.isdigit())))

    def map_by_cost[T](self, work: Callable[[int, int], T], n_rows: int, cost: float) -> list[T]:
        """Return ``work(start, stop)`` for chunks of rows that depend on the total ``cost``, not on the threads."""
        n_chunks = int(min(_MAX_CHUNKS, max(1, cost // _CHUNK_COST)))
        return self.map_chunks(work, n_rows, -(-n_rows // n_chunks))

    def iter_results[I, T](self, work: Callable[[I], T], items: Iterable[I]) -> Iterator[T]:
        """Yield ``work(item)`` in order, computed a few items ahead. ``work`` may itself use the pool."""
        pending: deque[Future[T]] = deque()
        executor = ThreadPoolExecutor(self.count, "spectral_gpu")
        try:
            for item in items:
                pending.append(executor.submit(contextvars.copy_context().run, work, item))
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)

    def map_chunks[T](
        self, work: Callable[[int, int], T], n_rows: int, step: int, max_threads: int | None = None
    ) -> list[T]:
        """Return ``work(start, stop)`` for chunks of ``step`` rows, in order.

        If ``work`` calls this method too, the chunks that run at once divide the threads among them.
        """
        if 0 < n_rows <= step:
            return [work(0, n_rows)]
        starts = range(0, n_rows, max(step, 1))
        waiting = deque(starts)
        results = {}
        n_sharing = _sharing_tasks.get()
        n_threads = max(1, min(self.count // n_sharing, len(starts), max_threads or self.count)) if self._pool else 1

        def process_queue() -> None:
            _sharing_tasks.set(n_sharing * n_threads)
            try:
                while waiting:
                    try:
                        start = waiting.popleft()
                    except IndexError:
                        break
                    results[start] = work(start, min(start + step, n_rows))
            finally:
                waiting.clear()  # after an error or Ctrl-C the other threads stop too

        if self._pool is None or n_threads < 2:
            process_queue()
        else:
            helpers = [self._pool.submit(contextvars.copy_context().run, process_queue) for _ in range(n_threads - 1)]
            try:
                contextvars.copy_context().run(process_queue)
            finally:
                wait(helpers)
            for helper in helpers:
                helper.result()
        return [results[start] for start in starts]
