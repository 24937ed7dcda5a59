"""JSON answers at batch 1: against the switch off, plain bursts, and with ngram."""

from dataclasses import replace

from vllm.sampling_params import StructuredOutputsParams

from benchmarks import common, schemas
from benchmarks.speculation import NGRAM, chat
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import compare, off_and_on

TOKENS = 96


def workload(name: str, prompt: str, schema: schemas.Schema) -> Workload:
    structure = StructuredOutputsParams(json=schema)
    sampling = {"temperature": 0, "structured_outputs": structure}
    return replace(chat(name, prompt, TOKENS), sampling=sampling)


def main() -> None:
    args = common.parse_arguments(__doc__, ["structured"])
    off, _, on = off_and_on(kwargs := common.engine_kwargs(common.SMALL))
    ngram = replace(
        on, name="on, ngram", llm_kwargs=kwargs | {"speculative_config": NGRAM}
    )
    requests = schemas.REQUESTS | {"fixed text": schemas.MUCH_FIXED_TEXT}
    workloads = []
    for name, (prompt, schema) in requests.items():
        workloads.append(structured := workload(name, prompt, schema))
        free = {"temperature": 0, "ignore_eos": True}
        workloads.append(
            replace(structured, name=f"{name}, free", output_len=48, sampling=free)
        )
    comparison = compare([off, on, ngram], workloads, args.repeats)
    common.publish(comparison, args.out, "structured")

    def ms(name: str, mode: str = "on") -> float:
        return common.result(comparison, name, mode)["ms_per_token"]

    for name in schemas.REQUESTS:
        run = comparison.runs[name]["on"][-1]
        share = run.counters["burst_tokens"] / len(run.tokens[0])
        common.verdict(f"{name}, share of tokens from bursts", share, at_least=0.85)
        ratio = ms(name) / ms(f"{name}, free")
        common.verdict(f"{name}, time against plain bursts", ratio, at_most=1.1)
    gain = ms("fixed text") / ms("fixed text", ngram.name)
    common.verdict("fixed text, speed-up by ngram", gain, at_least=1.3)


if __name__ == "__main__":
    main()
