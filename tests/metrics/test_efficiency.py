import pytest

from vllm_plugin_zero.metrics.efficiency import beaten, restate

OLD = {"flops": 10, "bytes": 20, "source": "measured"}


@pytest.mark.parametrize(
    ("measured", "peak", "shares", "source"),
    [
        (40, 40, [80, 20], "measured"),
        (25, 32, [100, 25], "measured, raised to the best of this run"),
    ],
)
def test_shares_are_restated_against_the_higher_peak(measured, peak, shares, source):
    rows = [
        {"decoder IO efficiency(%)": 160, "decoder HFU(%)": 30, "host wait(%)": 7},
        {"context IO efficiency(%)": 40, "decoder HFU(%)": None},
    ]
    assert beaten(rows)
    new = restate(rows, OLD, OLD | {"bytes": measured})
    assert new == {"flops": 10, "bytes": peak, "source": source}
    assert [list(row.values()) for row in rows] == [[shares[0], 30, 7], [shares[1], None]]
    assert not beaten(rows)
