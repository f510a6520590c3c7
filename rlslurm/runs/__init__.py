"""Runs: start them, find them, and read what happened to them."""
