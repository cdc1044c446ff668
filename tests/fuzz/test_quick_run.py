from collections import Counter

import pytest

from fuzz.trial import run_trial


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_schedules_keep_the_result(first):
    accepted = sum(map(run_trial, range(first, first + 25)), Counter())
    assert accepted["split"] and len(accepted) > 15
