"""How many workers may share each pass."""

from rayft.config.sections import ParallelConfig

# On the CPU and off it. `auto` leaves a worker at least this much of the longest example.
_FEWEST_TOKENS = {True: 512, False: 2048}
_TOKENS_FOR_A_WORKER = 8192


def sequence_degrees(
    parallel: ParallelConfig, workers: int, on_a_node: int, batch_size: int, longest: int, on_cpu: bool
) -> tuple[int, ...]:
    """Each divides the workers. The one to prefer comes first: a small one, and one within a node."""
    divisors = [degree for degree in range(1, workers + 1) if workers % degree == 0]
    if parallel.sequence != "auto":  # a run takes only counts that it divides, but a plan may try others
        return (next((degree for degree in divisors if degree >= parallel.sequence), workers),)
    allowed = [degree for degree in divisors if degree == 1 or longest // degree >= _FEWEST_TOKENS[on_cpu]]
    with_none_idle = [degree for degree in allowed if degree * batch_size >= workers] or allowed[-1:]
    return tuple(sorted(with_none_idle, key=lambda degree: on_a_node % degree > 0))


def workers_for_an_example(longest: int) -> int:
    """How many are worth taking for each example of a step, if they can share it."""
    return max(1, longest // _TOKENS_FOR_A_WORKER)
