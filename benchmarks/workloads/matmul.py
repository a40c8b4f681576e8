"""Matrix multiplication beside numpy, which uses the same cores through BLAS."""

from benchmarks import inputs
from benchmarks.harness.workload import Contender, Workload


def workloads(quick):
    def workload(name, title, order, flags, most=None, repeats=None):
        return Workload(
            name,
            f"{order} x {order} product, {title}: load, multiply, save",
            {"path": lambda: inputs.matrix(order)},
            [
                Contender("Granules", "matmul", "granules", {"flags": flags}),
                Contender("numpy", "matmul", "numpy", most=most),
            ],
            repeats=repeats,
        )

    order, stream = 2000 if quick else 4000, ["--mode", "stream"]
    return [
        workload("matmul", "BSP", order, [], None if quick else 1.2),
        workload("matmul-stream", "data-driven", order, stream),
        workload("matmul-maps", "16,000 maps", 1000, [*stream, "--maps", "16000"], repeats=1),
    ]
