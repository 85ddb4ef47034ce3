"""FSDP2 and ZeRO-3 behind one protocol."""
