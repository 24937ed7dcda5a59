"""Stand-ins for suffix decoding, without adaptive verification.

Finished responses form a ring of tokens, with -1 after each. Two hash tables, keyed
by the 4 and the 2 tokens before a position, hold `document << 32 | position`.
"""

from typing import Any

import numpy as np

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.noise import times
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.kernels.repeats import longest_repeat, shared_tail
from vllm_plugin_zero.cpu.kernels.workspace import workspace
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel

_KEY_LENGTHS = (4, 2)
_POSITION = 0xFFFFFFFF


@inlined
def _bucket(index: Any, which: int, end: Pointer) -> Pointer:
    """The slots of table `which` for the tokens just before `end`."""
    table, multiplier, buckets, slots = index
    key = 0
    for back in range(_KEY_LENGTHS[which]):
        key = times(key ^ end[-1 - back], multiplier)
    return at(table, (which * buckets + ((key >> 29 ^ key) & (buckets - 1))) * slots)


@inlined
def _find(
    entries: Pointer, lengths: Pointer, index: Any, corpus: Any, end: Pointer, depth: int
) -> int:
    """List the distinct corpus positions that continue the tokens before `end`."""
    (tokens, size), found = corpus, 0
    for which in range(2):
        if depth < _KEY_LENGTHS[which]:
            continue
        bucket = _bucket(index, which, end)
        for slot in range(index[3]):
            position = bucket[slot] & _POSITION
            if bucket[slot] < 0 or position >= size or tokens[position] < 0:
                continue
            length = shared_tail(at(tokens, position), end, min(depth, position))
            usable = length >= _KEY_LENGTHS[which]
            for earlier in range(found):
                usable &= entries[earlier] & _POSITION != position
            if usable:
                entries[found], lengths[found] = bucket[slot], length
                found += 1
    return found


@inlined
def _vote(
    chain: Pointer, voters: Pointer, count: int, corpus: Any, most: int
) -> tuple[int, int]:
    """Follow the majority, newest first in a tie. Returns the length and the votes."""
    (tokens, size), votes = corpus, 0
    for step in range(most):
        best, newest = 0, -1
        for i in range(count):
            position = (voters[i] & _POSITION) + step
            if position >= size or tokens[position] < 0:
                continue
            agreeing = 0
            for j in range(count):
                other = (voters[j] & _POSITION) + step
                agreeing += other < size and tokens[other] == tokens[position]
            if agreeing > best or (agreeing == best and voters[i] > newest):
                best, newest, chain[step] = agreeing, voters[i], tokens[position]
        if best == 0:
            return step, votes
        votes, remaining = votes + best, 0
        for i in range(count):
            position = (voters[i] & _POSITION) + step
            if position < size and tokens[position] == chain[step]:
                voters[remaining] = voters[i]
                remaining += 1
        count = remaining
    return most, votes


@replaces_kernel()
def scan_for_suffix(
    start: int,
    stop: int,
    token_ids_ptr: Pointer,
    token_ids_stride: int,
    idx_mapping_ptr: Pointer,
    total_len_ptr: Pointer,
    num_sampled_ptr: Pointer,
    scratch_ptr: Pointer,
    scratch_stride: int,
    Lp1: int,
    MAX_DEPTH: int,
) -> None:
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        history = at(token_ids_ptr, row * token_ids_stride)
        count = total_len_ptr[row] if num_sampled_ptr[i] > 0 else 0
        length, end = longest_repeat(history, count, MAX_DEPTH)
        scratch_ptr[i * scratch_stride] = length * Lp1 + end


@replaces_kernel(
    ignored="num_blocks stats_ptr last_bucket_ptr last_valid_ptr conf_ptr ADAPTIVE"
)
def propose_suffix(
    start: int,
    stop: int,
    token_ids_ptr: Pointer,
    token_ids_stride: int,
    idx_mapping_ptr: Pointer,
    total_len_ptr: Pointer,
    num_sampled_ptr: Pointer,
    last_sampled_ptr: Pointer,
    scratch_ptr: Pointer,
    scratch_stride: int,
    Lp1: int,
    corpus_ptr: Pointer,
    corpus_len: int,
    table_ptr: Pointer,
    drafts_ptr: Pointer,
    num_valid_ptr: Pointer,
    HAS_CORPUS: int,
    HASH_MUL: int,
    NUM_BUCKETS: int,
    SLOTS: int,
    MAX_DEPTH: int,
    K: int,
) -> None:
    index, corpus = (table_ptr, HASH_MUL, NUM_BUCKETS, SLOTS), (corpus_ptr, corpus_len)
    entries = workspace(6 * SLOTS + K, np.int64)
    lengths, voters = at(entries, 2 * SLOTS), at(entries, 4 * SLOTS)
    chain = at(entries, 6 * SLOTS)
    for i in range(start, stop):
        row, drafts = idx_mapping_ptr[i], at(drafts_ptr, i * K)
        history, count = at(token_ids_ptr, row * token_ids_stride), total_len_ptr[row]
        depth = min(MAX_DEPTH, count) if HAS_CORPUS else 0
        found = _find(entries, lengths, index, corpus, at(history, count), depth)

        # Each match length gets a vote among the matches at least that long. The
        # most votes for each voter wins, and in a tie the longer match.
        match, valid, best_votes, best_voters = 0, 0, -1, 1
        for candidate in range(found):
            voting = 0
            for j in range(found):
                if lengths[j] >= lengths[candidate]:
                    voters[voting] = entries[j]
                    voting += 1
            length, votes = _vote(chain, voters, voting, corpus, K)
            lead = votes * best_voters - best_votes * voting
            if lead > 0 or (lead == 0 and lengths[candidate] > match):
                match, valid = lengths[candidate], length
                best_votes, best_voters = votes, voting
                for j in range(length):
                    drafts[j] = chain[j]

        own_match, end = divmod(scratch_ptr[i * scratch_stride], Lp1)
        if own_match >= match:
            valid = min(K, count - end) if own_match else 0
            for j in range(valid):
                drafts[j] = history[end + j]
        num_valid_ptr[i] = valid if num_sampled_ptr[i] > 0 else 0
        for j in range(num_valid_ptr[i], K):
            drafts[j] = last_sampled_ptr[row]


@replaces_kernel(ignored="num_docs")
def ingest(
    start: int,
    stop: int,
    token_ids_ptr: Pointer,
    token_ids_stride: int,
    docs_ptr: Pointer,
    total_len_ptr: Pointer,
    corpus_ptr: Pointer,
    corpus_len: int,
    head_ptr: Pointer,
    doc_seq_ptr: Pointer,
    head_out_ptr: Pointer,
    doc_seq_out_ptr: Pointer,
    table_ptr: Pointer,
    HASH_MUL: int,
    NUM_BUCKETS: int,
    SLOTS: int,
) -> None:
    index, head = (table_ptr, HASH_MUL, NUM_BUCKETS, SLOTS), head_ptr[0]
    for i in range(start, stop):
        row, document = docs_ptr[2 * i], doc_seq_ptr[0] + i
        first = max(docs_ptr[2 * i + 1], total_len_ptr[row] - corpus_len + 1)
        tokens = at(token_ids_ptr, row * token_ids_stride + first)
        count = max(total_len_ptr[row] - first, 0)
        if head + count >= corpus_len:
            head = 0
        for j in range(count):
            corpus_ptr[head + j] = tokens[j]
            for which in range(2):
                if j >= _KEY_LENGTHS[which]:
                    slot = at(_bucket(index, which, at(tokens, j)), document % SLOTS)
                    slot[0] = max(slot[0], document << 32 | head + j)
        corpus_ptr[head + count] = -1
        head += count + 1
    head_out_ptr[0], doc_seq_out_ptr[0] = head, doc_seq_ptr[0] + stop
