"""`rayft plan`: what a run will do and need."""
