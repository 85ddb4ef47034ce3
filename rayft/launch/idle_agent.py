"""Ray's dashboard agent with none of its modules. A raylet does not start without one.

Usage: python -P idle_agent.py [ARGUMENT ...]
"""

import runpy
from unittest import mock

if __name__ == "__main__":
    with mock.patch("ray.dashboard.utils.get_all_modules", return_value=[]):
        runpy.run_module("ray.dashboard.agent", run_name="__main__")
