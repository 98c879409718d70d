"""Products by expert on sm_90, in Gluon, where some warps load and others multiply."""
