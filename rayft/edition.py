"""Which of rayft's mathematics a run has. A run keeps the edition that it began under.

A fix that changes a run's losses is a new edition's, so that a run begun before it continues unchanged.
"""

FIRST_EDITION = 1
EDITION = 2
