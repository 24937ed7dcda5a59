import pytest

from tests.engines import Engine, greedy
from tests.forks import serve
from tests.models import random_prompts
from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler

PROMPTS = random_prompts([4, 9])


class Counting(ZeroScheduler):
    added = 0

    def add_request(self, request):
        self.added += 1
        super().add_request(request)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_subclass_bursts(llama, stock, is_async):
    with Engine(llama, scheduler_cls=Counting, async_scheduling=is_async) as engine:
        assert engine.generate(PROMPTS, greedy(40)) == stock.generate(PROMPTS, greedy(40))
        assert engine.stats["burst_tokens"] == 78
        assert engine.scheduler.added == 2


def test_a_subclass_serves_and_exports_our_series(llama, stock, tmp_path):
    flags = "--dtype", "float32", "--scheduler-cls", f"{__name__}.Counting"
    expected = [answer.tokens for answer in stock.generate(PROMPTS, greedy(20))]
    with serve(llama, tmp_path, *flags) as server:
        assert server.greedy(PROMPTS, 20) == expected
        assert server.metric("vllm:zero_bursts_total") > 0
