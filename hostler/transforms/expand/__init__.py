"""Rewrites the ops that StableHLO lacks, or leaves unspecified, into those that lowering takes."""
