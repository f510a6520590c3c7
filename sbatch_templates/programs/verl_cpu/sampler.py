"""Generate responses with transformers, inside a rank, where a GPU run would use vLLM."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import ensure_async_iterator


class Sampler(BaseRollout):
    """A whole copy of the policy: the sharded one can only run on all ranks in step."""

    def __init__(self, *args: Any, replica_rank: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        torch.manual_seed(self.config.seed + replica_rank + torch.distributed.get_rank())
        self.policy = AutoModelForCausalLM.from_pretrained(self.model_config.local_path, dtype=torch.float32)
        ends = self.policy.generation_config.eos_token_id or self.model_config.tokenizer.eos_token_id
        self.ends: list[int] = [ends] if isinstance(ends, int) else list(ends)
        # Drop the model's suggested sampling settings, so that only the job's apply.
        self.policy.generation_config = GenerationConfig(eos_token_id=self.ends, pad_token_id=self.ends[0])
        self.step: int | None = None

    async def update_weights(self, weights: Any, global_steps: int | None = None, **_options: Any) -> None:
        """Copy in the trained weights."""
        own = self.policy.state_dict()
        async for name, trained in ensure_async_iterator(weights):
            own[name].copy_(trained.detach())
        self.step = global_steps

    async def release(self) -> None:
        """Keep the weights: there is no device to clear for training."""

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    def answer(self, prompts: list[list[int]], params: dict[str, Any]) -> list[Any]:
        """Return one TokenOutput per prompt, given vLLM's sampling parameters."""
        size = self.config.max_num_seqs
        chunks = (prompts[start : start + size] for start in range(0, len(prompts), size))
        return [output for chunk in chunks for output in self._answer_together(chunk, params)]

    def _answer_together(self, prompts: list[list[int]], params: dict[str, Any]) -> list[Any]:
        batch = self.model_config.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        options = {"max_new_tokens": params.get("max_tokens") or self.config.response_length}
        if params["temperature"] > 0:
            # "No limit" is a top_k of -1 to vLLM and of 0 to transformers.
            top_k = max(params["top_k"], 0)
            options.update(do_sample=True, temperature=float(params["temperature"]), top_p=params["top_p"], top_k=top_k)
        result = self.policy.generate(**batch, **options, return_dict_in_generate=True, output_scores=True)
        responses = result.sequences[:, batch["input_ids"].shape[1] :]
        log_probs = self.policy.compute_transition_scores(result.sequences, result.scores, normalize_logits=True)

        outputs = []
        for tokens, token_log_probs in zip(responses.tolist(), log_probs.tolist(), strict=True):
            length = min((tokens.index(end) + 1 for end in self.ends if end in tokens), default=len(tokens))
            outputs.append(
                TokenOutput(
                    token_ids=tokens[:length],
                    log_probs=token_log_probs[:length] if params.get("logprobs") else None,
                    stop_reason="completed",
                    extra_fields={"global_steps": self.step},
                )
            )
        return outputs
