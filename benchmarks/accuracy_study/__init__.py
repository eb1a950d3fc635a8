"""The accuracy study. ../accuracy.py runs it."""
