"""What the `expertway` command and the scripts in benchmarks/ share: workloads, timing, baselines and a model."""
