"""The training loop. It needs a process group, a feed of examples and somewhere to report.

Read `job`, `loop` and `learner` first. `loading` makes a learner, with `planning`, `startup_check`, `ahead`
and `weight_cache`. `saving` and `keeping` store its state. `reference`, `teacher` and `rollouts` serve the
objectives that declare a need for them.
"""
