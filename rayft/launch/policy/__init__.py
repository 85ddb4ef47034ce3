"""Supervision's decisions: from observations and a time to orders, with no Ray and no clock."""
