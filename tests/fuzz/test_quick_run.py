from collections import Counter

import pytest

from fuzz import irregular, meaning
from fuzz.trial import run_trial


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_schedules_keep_the_result(first):
    accepted = sum(map(run_trial, range(first, first + 25)), Counter())
    assert accepted["split"] and len(accepted) > 15


@pytest.mark.parametrize(
    ("seed", "step"), [(70994, "unsafe_set_dtype"), (71374, "prefetch_next"), (72432, "transform_block_layout")]
)
def test_a_converted_copy_a_hint_below_zero_and_a_decided_condition(seed, step):
    assert run_trial(seed)[step]


def test_a_copy_for_a_fused_loop_of_run_time_pieces_ends():
    assert run_trial(81242)["cache_read"]


def test_a_lone_element_is_not_prefetched():
    assert not run_trial(80096)["prefetch_next"]


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_python_means_what_it_does_in_cpython(first):
    seeds = [seed for seed in range(first, first + 30) if seed % 4 != 3]
    assert sum(map(meaning.run_trial, seeds), Counter()) == {"agreed": len(seeds)}


@pytest.mark.parametrize("seed", range(3, 16, 4))
def test_random_array_code_means_what_it_does_in_numpy(seed):
    assert meaning.run_trial(seed) == {"agreed": 1}


@pytest.mark.parametrize("first", (20, 40))
def test_irregular_loops_keep_their_meaning_under_any_choice_of_the_rules(first):
    assert sum(map(irregular.run_trial, range(first, first + 20)), Counter())["vectorize"]
