from collections import Counter

from fuzz.gpu import run_trial


def test_random_gpu_schedules_keep_the_result():
    seen = sum(map(run_trial, range(60)), Counter())
    assert seen["ran"] > 30
    assert all(seen[name] for name in ("barrier", "shuffle", "cp.async", "mma", "distribute", "pipeline"))
