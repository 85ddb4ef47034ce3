from hypothesis import given
from hypothesis import strategies as st

from rayft.engine.micro_batches import cut


@given(
    lengths=st.lists(st.integers(1, 50), max_size=30),
    layout=st.sampled_from(["packed", "padded", "single"]),
    budget=st.integers(1, 120),
)
def test_each_example_is_in_one_group_and_groups_keep_to_the_budget(lengths, layout, budget):
    groups = cut(lengths, layout, budget)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups):
        cost = sum(sizes) if layout == "packed" else max(sizes) * len(sizes)
        assert len(sizes) == 1 or (sizes and layout != "single" and cost <= budget)


def test_packed_groups_are_few_and_even():
    lengths = [60, 50, 40, 30, 20, 10]
    assert sorted(sum(lengths[index] for index in group) for group in cut(lengths, "packed", 200)) == [
        100,
        110,
    ]
