"""The kernels and functions of vLLM's that the CPU platform stands in for."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class Original(NamedTuple):
    """A stand-in takes each of its original's arguments, or lists it here."""

    name: str  # Within `vllm.v1`.
    # Of no use on a CPU, or of a feature that the CPU refuses. Tile sizes need no entry.
    ignored: str = ""
    # With any of these off its default, vLLM's own function runs.
    declined: str = ""
    # Arguments that older releases lack, with the value that keeps their behaviour.
    added: Mapping[str, Any] = {}

    @property
    def qualified_name(self) -> str:
        return f"vllm.v1.{self.name}"


TILE_SIZE = re.compile(r"\w*BLOCK(_SIZE)?(_[A-Z])?|\w+_PO2|TEMPORAL_TILES|PADDED_COLS")
_INPUTS = "worker.gpu.input_batch"
_SAMPLE = "worker.gpu.sample"
_SPEC = "worker.gpu.spec_decode"
_HEADS = f"{_SPEC}.target_dependent_ar.speculator"
_MAMBA = "worker.mamba_utils"
_MODULES = f"{_SPEC}.multi_module_mtp.speculator"

# By the feature that needs them, as contract.toml names it, and then by stand-in.
BY_FEATURE: dict[str, dict[str, Original]] = {
    "any model": {
        "apply_write": Original("worker.gpu.buffer_utils._apply_write_kernel"),
        "gather_block_tables": Original(
            "worker.gpu.block_table._gather_block_tables_kernel"
        ),
        "compute_slot_mappings": Original(
            "worker.gpu.block_table._compute_slot_mappings_kernel",
            "dcp_sharded cp_rank CP_SIZE CP_INTERLEAVE",
        ),
        "zero_blocks": Original("worker.utils._zero_kv_blocks_kernel"),
        "prepare_prefill_inputs": Original(f"{_INPUTS}._prepare_prefill_inputs_kernel"),
        "prepare_pos_seq_lens": Original(f"{_INPUTS}._prepare_pos_seq_lens_kernel"),
        "combine_sampled_and_draft_tokens": Original(
            f"{_INPUTS}._combine_sampled_and_draft_tokens_kernel"
        ),
        "get_num_sampled_and_rejected": Original(
            f"{_INPUTS}._get_num_sampled_and_rejected_kernel",
            added={"IS_SINGLE_TOKEN": False},
        ),
        "post_update": Original(f"{_INPUTS}._post_update_kernel"),
        "post_update_num_computed_tokens": Original(
            f"{_INPUTS}._post_update_num_computed_tokens_kernel"
        ),
        "log_softmax": Original(f"{_SAMPLE}.logprob._topk_log_softmax_kernel"),
        "ranks": Original(f"{_SAMPLE}.logprob._ranks_kernel"),
        "list_token_ids": Original(f"{_SAMPLE}.logprob._fill_logprob_token_ids_kernel"),
        "next_prompt_tokens": Original(
            f"{_SAMPLE}.prompt_logprob._prompt_logprobs_token_ids_kernel"
        ),
        "min_p": Original(f"{_SAMPLE}.min_p._min_p_kernel"),
        "count_tokens": Original(f"{_SAMPLE}.penalties._bincount_kernel"),
        "penalties": Original(f"{_SAMPLE}.penalties._penalties_kernel"),
        "bias": Original(f"{_SAMPLE}.logit_bias._bias_kernel"),
        "bad_words": Original(f"{_SAMPLE}.bad_words._bad_words_kernel"),
        "grammar": Original(
            "worker.gpu.structured_outputs._apply_grammar_bitmask_kernel"
        ),
        "divide_by_temperature": Original(f"{_SAMPLE}.gumbel._temperature_kernel"),
        "apply_top_k_top_p": Original(
            "sample.ops.topk_topp_sampler.apply_top_k_top_p", "has_topp_only_rows"
        ),
        "gumbel_sample": Original(
            f"{_SAMPLE}.gumbel.gumbel_sample",
            declined="use_fp64 logits_cache_source logits_cache_row_mapping",
            added={"bias": None},
        ),
        "greedy_argmax": Original(f"{_SAMPLE}.greedy_argmax.greedy_argmax"),
    },
    "thinking budgets": {
        "find_markers": Original(
            f"{_SAMPLE}.thinking_budget._update_committed_marker_cache_kernel"
        ),
        "force_end": Original(f"{_SAMPLE}.thinking_budget._thinking_budget_kernel"),
    },
    "M-RoPE": {
        "prepare_rope_positions": Original(
            "worker.gpu.mm.rope._prepare_rope_positions_kernel"
        )
    },
    "speculation": {
        "expand_idx_mapping": Original(f"{_INPUTS}._expand_idx_mapping_kernel"),
        "flatten_sampled": Original(f"{_SPEC}.rejection_sampler._flatten_sampled_kernel"),
        "gather_draft_sampled": Original(
            f"{_SPEC}.rejection_sampler._gather_draft_sampled_kernel"
        ),
        "rejection_sample": Original(
            f"{_SPEC}.rejection_sampler_utils.rejection_sample",
            ignored="expanded_idx_mapping expanded_local_pos skip_masked_vocab_blocks "
            "fly_entropy_threshold fly_entropy_top_k",
            declined="synthetic_conditional_rates use_fp64 "
            "fly_window_size contexts watermarking watermarking_skip_mask watermark_key",
            added={"draft_temperature": None},
        ),
    },
    "ngram drafts": {
        "scan_for_ngram": Original(f"{_SPEC}.ngram.speculator._ngram_scan_kernel"),
        "propose_ngram": Original(
            f"{_SPEC}.ngram.speculator._ngram_finalize_kernel", "num_sampled_ptr N_BLOCKS"
        ),
    },
    "suffix drafts": {
        "scan_for_suffix": Original(
            f"{_SPEC}.suffix.speculator._suffix_local_scan_kernel"
        ),
        "propose_suffix": Original(
            f"{_SPEC}.suffix.speculator._suffix_finalize_kernel",
            "num_blocks stats_ptr last_bucket_ptr last_valid_ptr conf_ptr ADAPTIVE",
        ),
        "ingest": Original(
            f"{_SPEC}.suffix.speculator._suffix_ingest_kernel", "num_docs"
        ),
    },
    "draft models": {
        "prepare_draft_model_pass": Original(
            f"{_SPEC}.standalone_ar.speculator._prepare_prefill_inputs_kernel"
        ),
        "prepare_first_head_pass": Original(f"{_HEADS}._prepare_prefill_inputs_kernel"),
        "prepare_second_head_pass": Original(f"{_HEADS}._prepare_decode_inputs_kernel"),
        "finish_head_pass": Original(f"{_HEADS}._update_draft_inputs_kernel"),
    },
    "block drafts": {
        "prepare_block_pass": Original(
            f"{_SPEC}.dflash.speculator._prepare_dflash_inputs_kernel",
            "block_stride cp_rank PAD_SLOT_ID CP_SIZE CP_INTERLEAVE NUM_PAD_PROGRAMS",
        )
    },
    "multi-module MTP": {
        "prepare_module_tokens": Original(f"{_MODULES}._prepare_input_buffers_kernel"),
        "prepare_module_states": Original(
            f"{_MODULES}._prepare_input_hidden_states_and_embeddings_kernel"
        ),
        "void_trailing_slots": Original(f"{_MODULES}._pad_trailing_draft_slots_kernel"),
        "cache_module_inputs": Original(f"{_MODULES}._cache_inputs_kernel"),
        "shift_tokens": Original(f"{_MODULES}._shift_input_ids_kernel"),
        "shift_embeddings": Original(f"{_MODULES}._shift_input_embeds_kernel"),
    },
    "hybrid models": {
        "find_columns": Original(
            f"{_MAMBA}.preprocess_mamba_align_fused_kernel", "HAS_IDX_MAPPING"
        ),
        "copy_states": Original(
            f"{_MAMBA}.precopy_mamba_align_fused_kernel",
            "num_reqs HAS_IDX_MAPPING ZERO_TEMPORAL_TOKEN_BIAS",
        ),
        "save_block_end": Original(
            f"{_MAMBA}.postprocess_mamba_fused_kernel",
            "num_scheduled_tokens_ptr num_draft_tokens_ptr num_reqs "
            "HAS_IDX_MAPPING PRECOMPUTED_NEW_COMPUTED SKIP_TEMPORAL_STATE_COPY",
        ),
        "note_accepted": Original(
            "worker.gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel"
        ),
    },
    "sampling masks": {
        "list_support": Original(f"{_SAMPLE}.output._compact_sampling_mask_kernel")
    },
}
ORIGINALS = {ours: original for f in BY_FEATURE.values() for ours, original in f.items()}
