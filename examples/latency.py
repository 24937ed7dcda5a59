"""Report latency and throughput: VLLM_LATENCY_DEBUG=1 python examples/latency.py"""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    for topic in ("rivers", "bridges", "clocks", "gardens"):
        llm.generate([f"A poem on {topic}:", f"Three facts on {topic}:"], params)

    report = llm.get_mlu_metrics(metrics_idx_start=1)  # The first call warmed up.
    if report is not None:
        llm.metric.to_csv("latency.csv")
        report.save_trace("latency.trace.json")
