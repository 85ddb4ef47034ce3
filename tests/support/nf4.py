"""What a weight becomes in NF4: bitsandbytes' codes, decoded by the format's definition.

The library's own AVX-512 kernel decodes wrongly where a row ends in the middle of a group of 64.
"""

import torch

from rayft.models.quantized import quantizer


def rounded(weight):
    codes, state = quantizer().quantize_4bit(weight.detach(), quant_type="nf4")
    indices = torch.cat([codes >> 4, codes & 15], dim=1).flatten()[: weight.numel()].long()
    return (state.code[indices] * state.absmax.repeat_interleave(64)[: len(indices)]).view_as(weight)
