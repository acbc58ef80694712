"""The data that all layers share: the job, its placement, its verdict and its report."""
