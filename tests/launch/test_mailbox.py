import pytest

from rayft.launch.train import mailbox
from rayft.launch.messages import GroupOrder


@pytest.mark.parametrize(
    ("dozes", "rank", "activity", "orders", "slept_s"),
    [
        (True, 0, "step", set(), 1.0),
        (True, 0, "step", {mailbox.STOP}, 0),
        (True, 0, "save", set(), 0),
        (True, 1, "step", set(), 0),
        (False, 0, "step", set(), 0),
    ],
)
def test_it_dozes_only_while_training_is_calm(monkeypatch, dozes, rank, activity, orders, slept_s):
    naps = []
    monkeypatch.setattr(mailbox.time, "sleep", naps.append)
    box = mailbox.Mailbox(dozes)
    box.order_attempt(GroupOrder(1, ["node"], {"node": 1}, b"", None))
    box.collect(pause_s=2.0)
    for order in orders:
        box.order(order)
    assert box.beat(1, rank, 0.0, 5, activity)[0] == orders
    assert sum(naps) == slept_s
