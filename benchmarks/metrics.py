"""What recording metrics costs."""

from benchmarks import common
from vllm_plugin_zero.cli.engine_process import Mode
from vllm_plugin_zero.cli.harness import compare, random_workload

if __name__ == "__main__":
    # A machine drifts by more than the cost, so the turns are short and many.
    args = common.parse_arguments(__doc__, ["on", "off"], repeats=80)
    for switch in args.only:
        env = {"VLLM_ZERO_OVERHEAD": switch}
        kwargs = common.engine_kwargs(common.SMALL)
        modes = [
            Mode("unrecorded", env, kwargs),
            Mode("control", env, kwargs),
            Mode("recorded", env | {"VLLM_LATENCY_DEBUG": "1"}, kwargs),
        ]
        comparison = compare(modes, [random_workload(1, 4, 20, 49152)], args.repeats)
        common.publish(comparison, args.out, f"metrics-switch-{switch}")
        speed = common.result(comparison, "batch 1", "recorded")["speedup"]
        common.verdict("cost in percent", 100 * (1 / speed - 1), at_most=2)
