"""What rayft asks of transformers' continuous batching beyond its public interface."""

from unittest import mock

from torch.nn import functional

from rayft.sampling.sampler import Sampler
from tests.sampling.test_sampler import model_of, requests_of, sampled


def test_a_prompts_samples_attend_in_one_call():
    sampler = Sampler(model_of("llama", num_hidden_layers=1), (), temperature=1.0)
    sampler.way(64)
    attention = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=attention) as spy:
        sampled(sampler, requests_of([5, 20, 9], samples=4, max_tokens=6))
    prompts_alone, then_their_samples = [1] * 3, [4] * 3 * 6
    assert [len(call.args[0]) for call in spy.call_args_list] == prompts_alone + then_their_samples
