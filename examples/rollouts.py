"""An RL loop on one device: sample, sleep while the trainer works, take its weights.

VLLM_ZERO_OVERHEAD=1 python examples/rollouts.py [MODEL]
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, RequestOutput, SamplingParams

PROMPTS = ["My favourite number is", "The year was"]


def train(policy: torch.nn.Module, outputs: list[RequestOutput]) -> float:
    """One step of REINFORCE that rewards digits. Returns the mean reward."""
    rollouts = [(o.prompt_token_ids, c) for o in outputs for c in o.outputs]
    rewards = torch.tensor([float(sum(map(str.isdigit, c.text))) for _, c in rollouts])
    for (prompt, answer), reward in zip(rollouts, rewards, strict=True):
        ids = torch.tensor([[*prompt, *answer.token_ids]])
        labels = ids.clone()
        labels[:, : len(prompt)] = -100
        ((reward - rewards.mean()) * policy(ids, labels=labels).loss).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    torch.optim.SGD(policy.parameters(), lr=0.02).step()
    policy.zero_grad()
    return rewards.mean().item()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = LLM(
        model,
        max_model_len=128,
        enable_sleep_mode=True,
        return_sampling_mask=True,
        logprobs_mode="processed_logprobs",
    )
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    params = SamplingParams(n=4, top_k=20, max_tokens=16, logprobs=0)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(3):
            outputs = llm.generate(PROMPTS, params, use_tqdm=False)
            llm.sleep(level=2)
            reward = train(policy, outputs)
            policy.save_pretrained(folder)
            llm.wake_up(["weights"])
            llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            llm.wake_up(["kv_cache"])
            tokens = llm.collective_rpc("zero_stats")[0]["burst_tokens"]
            print(f"step {step}: reward {reward:.2f}, {tokens} tokens from bursts so far")


if __name__ == "__main__":
    main(*sys.argv[1:])
