"""Which cases of a test are left to THOROUGH=1, so that the usual run stays short."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_except(quick, cases):
    """As in `parametrize`, a case is one value or a tuple of several."""
    assert set(quick) <= set(cases)
    return [case if case in quick else thorough(*case) if isinstance(case, tuple) else thorough(case) for case in cases]
