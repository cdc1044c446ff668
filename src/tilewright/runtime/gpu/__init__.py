"""Launching PTX: on an NVIDIA GPU, or in the emulator."""
