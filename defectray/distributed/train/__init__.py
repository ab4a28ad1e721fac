"""The Ray Train and Ray Data stages of model fitting."""
