"""The parts of against_triton.py."""
