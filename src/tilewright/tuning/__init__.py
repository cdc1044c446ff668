"""Measuring kernels, and searching for faster ones."""
