"""`python -m cubist` is the `cubist` command."""

from _cubist_launcher import cubist

cubist()
