"""The real supervisor, policy, lease and ledger, in simulated time, on a simulated cluster and storage."""
