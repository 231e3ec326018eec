import threading

import pytest

from decisiontool_runtime.engine import parallel
from decisiontool_runtime.engine.parallel import before_run, map_runs


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), ("0", 5), ("many", 5), ("", 5)])
def test_the_thread_count_follows_the_environment_or_the_cores(monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(parallel.os, "sched_getaffinity", lambda _: set(range(5)), raising=False)
    assert parallel.count_threads.__wrapped__() == expected


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("size", [0, 1, 500])
def test_results_keep_the_order_of_the_items(set_threads, threads, size):
    set_threads(threads)
    assert map_runs(lambda x: x * x, range(size)) == [x * x for x in range(size)]


def test_every_thread_works_including_the_caller(set_threads):
    set_threads(3)
    barrier = threading.Barrier(3, timeout=60)

    def run(_):
        barrier.wait()
        return threading.get_ident()

    used = set(map_runs(run, range(3)))
    assert len(used) == 3
    assert threading.get_ident() in used


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_any_thread_reaches_the_caller(set_threads, in_caller):
    set_threads(2)
    barrier, caller = threading.Barrier(2, timeout=60), threading.get_ident()

    def run(item):
        barrier.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise KeyError(item)

    with pytest.raises(KeyError):
        map_runs(run, range(2))
    assert map_runs(str, [1, 2]) == ["1", "2"]


@pytest.mark.parametrize("threads", [1, 4])
def test_the_hook_precedes_each_run_and_can_drop_the_rest(set_threads, threads):
    set_threads(threads)
    tickets, done = [None] * 10, []
    token = before_run.set(tickets.pop)
    try:
        with pytest.raises(IndexError):
            map_runs(done.append, range(1000))
    finally:
        before_run.reset(token)
    assert len(done) == 10


def test_a_short_call_does_not_wait_for_a_pool_that_a_long_call_holds(set_threads):
    set_threads(2)
    started, release = threading.Barrier(3, timeout=60), threading.Event()

    def hold(_):
        started.wait()
        release.wait(60)

    long = threading.Thread(target=map_runs, args=(hold, range(2)))
    long.start()
    started.wait()
    try:
        assert map_runs(str, [1, 2, 3]) == ["1", "2", "3"]
        assert long.is_alive()
    finally:
        release.set()
        long.join()
