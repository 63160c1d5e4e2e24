"""Shared by the test suites: rank processes, a one-process reference and exact comparison."""
