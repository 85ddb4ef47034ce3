import pytest
import torch

from rayft.models.forward import attention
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


@pytest.mark.parametrize("queries", [50, 35])
def test_a_window_taken_in_bands_gives_the_textbook_result(monkeypatch, queries):
    monkeypatch.setattr(attention, "_BAND", 16)
    parts = [torch.randn(rows, 2, 8, requires_grad=True) for rows in (queries, 50, 50)]
    distance = torch.arange(50 - queries, 50)[:, None] - torch.arange(50)
    scores = torch.einsum("qhd,khd->hqk", *parts[:2]) * 0.3 + ((distance >= 0) & (distance < 7)).log()
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), parts[2])
    found = attend(*parts, Documents([queries], key_lengths=[50]), 0.3, window=7, dropout=0.0)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(one, parts, grad) for one in (found, expected)))


def test_the_mask_of_late_queries_takes_no_memory():
    mask = attention._causal_at_the_end(2**19, 2**20)
    assert mask.untyped_storage().nbytes() < 100
    parts = [torch.randn(1, 1, rows, 8) for rows in (3, 5, 5)]
    masks = attention._causal_at_the_end(3, 5), torch.ones(3, 5, dtype=torch.bool).tril(2)
    torch.testing.assert_close(
        *(torch.nn.functional.scaled_dot_product_attention(*parts, one) for one in masks)
    )
