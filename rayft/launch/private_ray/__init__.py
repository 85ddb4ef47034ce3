"""Every use of Ray's private API. tests/launch/test_private_ray.py holds that."""
