"""What is compiled on a GPU, traced here without generating code."""

import functools

import pytest
import torch

from rayft.models.forward import compiled, head
from rayft.models.forward.fused import pointwise


def compiling_with(monkeypatch, backend, **options):
    monkeypatch.setattr(compiled, "is_worth_compiling", lambda _: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, **options))


def arguments_of(name, rows):
    values = [torch.randn(rows, 12) for _ in range(3)]
    if name == "_losses_and_gradient":
        return values[0], torch.randint(12, (rows, 1)), head.LogitTransform(2.0, 1.5), torch.rand(())
    return values[:2] if name == "gated" else values


@pytest.mark.parametrize(
    "function", [pointwise.gated, pointwise.gated_backward, pointwise._rotated, head._losses_and_gradient]
)
def test_one_graph_serves_every_length_and_gives_the_uncompiled_result(monkeypatch, function):
    graphs, plain = [], function.__wrapped__
    compiling_with(monkeypatch, lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    fast = compiled.compiled_when_large(plain)
    for rows in (5, 9, 31):
        arguments = arguments_of(plain.__name__, rows)
        torch.testing.assert_close(fast(*arguments), plain(*arguments))
    assert len(graphs) == 1


def test_without_a_compiler_it_warns_once_and_goes_on(monkeypatch, caplog):
    def missing(*_):
        raise FileNotFoundError("cc")

    compiling_with(monkeypatch, missing)
    doubled = compiled.compiled_when_large(lambda values: values * 2)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2], [2, 2]]
    assert caplog.text.count("runs uncompiled") == 1
