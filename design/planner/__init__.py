"""Predicting what a plan costs on a cluster, and choosing one."""
