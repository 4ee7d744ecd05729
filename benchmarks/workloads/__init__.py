"""One module per family of workloads. Peers are imported inside the workload that needs them."""
