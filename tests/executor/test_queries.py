import pytest

from tests.engines import greedy
from vllm_plugin_zero.executor import zero_overhead_stream


def test_a_query_from_admission_to_its_last_token(zero):
    front, executor = zero.llm.llm_engine, zero.runner.executor
    with zero.bursts_of(4):
        request_id = front.add_request(
            "query", {"prompt_token_ids": [5, 6, 7]}, greedy(10)
        )
        front.step()
        assert executor.queries[request_id].length_limit == 13
        bursts = set()
        while front.has_unfinished_requests():
            bursts |= {slot.burst for slot in executor._slots if slot.burst}
            for output in front.step():
                tokens = list(output.outputs[0].token_ids)
    bursts |= {slot.burst for slot in executor._slots if slot.burst}
    updates = sorted(burst.result().updates[0][:3] for burst in bursts)
    assert updates == [
        (8, tokens[1:5], False),
        (12, tokens[5:9], False),
        (13, tokens[9:], True),
    ]
    zero.assert_idle()


def test_each_device_has_one_stream(zero):
    device = zero.runner.device
    assert zero_overhead_stream(device) is zero_overhead_stream(str(device))
    with pytest.raises(ValueError, match="meta has no dedicated stream"):
        zero_overhead_stream("meta")
