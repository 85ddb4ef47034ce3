"""Examples that begin alike, with a system prompt for instance, need their beginning computed only once."""

import numpy as np


def distinct_tokens(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Two tokens are the same if all that leads up to them is.

    With the rows laid end to end: where each distinct token stands, and which one stands at each place.
    """
    rows = [row.astype(np.int64) for row in rows]
    numbers = [np.empty(0, dtype=np.int64)] * len(rows)
    count, before, numbers_before = 0, rows[0][:0], numbers[0]
    # In this order no row has more in common with any earlier row than with the one just before it.
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        row = rows[index]
        overlap = min(len(row), len(before))
        shared = int(np.argmax(np.append(row[:overlap] != before[:overlap], True)))
        numbers[index] = np.concatenate([numbers_before[:shared], count + np.arange(len(row) - shared)])
        count, before, numbers_before = count + len(row) - shared, row, numbers[index]
    at_each_place = np.concatenate(numbers)
    return np.unique(at_each_place, return_index=True)[1], at_each_place
