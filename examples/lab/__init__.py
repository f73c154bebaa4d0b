"""What the benchmarks need beyond `executor.lab`: peers, data, disks and tables."""
