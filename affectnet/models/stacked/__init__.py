"""Layers that compute many independent ensemble members in one batched operation."""
