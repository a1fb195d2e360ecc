"""The steps that `--skip` can leave out. The passes themselves work on private structures."""

__all__ = ["NAMES"]

NAMES = (
    "roll_loops",
    "pack_gates",
    "merge_convolutions",
    "fold_batchnorm",
    "fuse_activations",
    "merge_linears",
    "prune_rows",
    "skip_padding",
    "store_size_work",
    "quantize",
    "weigh_costs",
    "tune_speed",
    "fit_budget",
    "fuse_kernels",
)
