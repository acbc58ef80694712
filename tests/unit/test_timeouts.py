"""The inequalities that the runtime's deadlines must keep."""

import pytest

from orch.diagnose import evidence
from orch.model import timeouts as t
from orch_agent.contain.lease import Lease
from orch_agent.protocol import messages as m


@pytest.mark.parametrize("lease", [1, 2, 5, 30, 120, 86400])
def test_a_node_has_several_chances_within_its_lease(lease):
    beat = Lease(0, lease, 0).beat_interval(False)
    assert beat < t.renew_after(lease) < t.second_link_after(lease) <= lease / 2
    assert 2 * beat < lease / 2  # so nodes that are cut off together are not each other's witnesses
    assert t.SERVER_ALIVE * (t.server_alive_count(lease) - 1) > lease


def test_each_wait_outlasts_what_it_waits_for():
    assert t.TICK < t.OWN_STALL
    assert t.FENCE_SLACK > m.GUARDIAN_SLACK
    assert t.SAVE_BEFORE_STOP < t.REPLY
    assert t.LOOK_AFTER_CLOSE > m.KILL_WAIT
    assert t.SETTLE_TIMEOUT > t.STACKS + evidence.BRIEF and t.SETTLE_TIMEOUT > t.SETTLE
    assert t.CONNECT < t.BOOT_WAIT < t.LOGIN and t.CONNECT < t.HAND_OVER
    assert t.DISK_DOUBT + t.DISK_ANSWER < t.DISK_LIMIT < t.REQUEST
