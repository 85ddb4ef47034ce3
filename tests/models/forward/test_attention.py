import pytest
import torch

from rayft.models.forward.attention import Documents, attend


@pytest.mark.parametrize("lengths", [[1, 95, 97, 300], [511, 511], [700, 3], [1023, 1023]])
def test_documents_of_any_length_get_the_textbook_result_and_gradients(lengths):
    torch.manual_seed(0)
    parts = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    query, key, value = (part.double().repeat_interleave(4 // part.shape[1], 1) for part in parts)
    visible = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    weights = (torch.einsum("qhd,khd->hqk", query, key) * 0.3 + visible.log()).softmax(dim=-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value).float()
    found, grad = attend(*parts, Documents(lengths), 0.3, window=0, dropout=0.0), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, parts, grad) for one in (found, expected)))
