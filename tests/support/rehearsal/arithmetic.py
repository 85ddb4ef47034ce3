"""The floating-point operations in a kernel's matrix products."""

import itertools

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


def flops_of(name, args, edges):
    if name in _LEFT_FACTOR:
        left, right = args[_LEFT_FACTOR[name] :][:2]
        return 2 * left.numel() * right.shape[-1]
    if name.startswith("dropped_"):  # tokens, by joined ranks, by width
        return 2 * len(args[0]) * args[2 if name == "dropped_low" else 0].shape[1] * args[4].shape[1]
    if name == "_grouped_mm":
        return 2 * args[0].numel() * args[1].shape[-1]
    if "attention" not in name and "attn" not in name:
        return 0
    is_backward = "backward" in name
    query, key = args[is_backward:][:2]
    if query.ndim == 3:
        pairs = sum((end - start) ** 2 for start, end in itertools.pairwise(edges)) * query.shape[1]
    else:
        pairs = query.shape[:-1].numel() * key.shape[2]
    # Two products forward and five backward, over the causal half.
    return (5 if is_backward else 2) * pairs * query.shape[-1]
