"""Devices, meshes, processes and platform tuning."""
