"""Every workload, by name, in the order of the table."""

from benchmarks.compare.workloads import frontend, gpt2, kernels, loops, untuned, vision

WORKLOADS = {
    workload.name: workload
    for module in (kernels, gpt2, loops, vision, untuned, frontend)
    for workload in module.WORKLOADS
}
