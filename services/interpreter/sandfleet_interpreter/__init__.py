"""Runs cells on Jupyter kernels, inside a sandbox, for the clients of E2B's code interpreter."""
