"""Runs a graph on many lanes at once. A batched value has its lanes on axis 0."""

from hostler.transforms.batching import control, effects, nn, rules, sharding, windows
from hostler.transforms.batching.core import BATCHING, Lanes, at_each_position
